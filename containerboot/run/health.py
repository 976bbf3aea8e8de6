"""The four questions that we answer: alive, healthy, ready for the kubelet, and ready in full."""

from collections.abc import Iterator

from containerboot.base.mounted import Condition
from containerboot.base.troubles import Topic, Trouble
from containerboot.run.stores import Lasting, Life, Parts
from containerboot.run.wiring import current_claims
from containerboot.settings.model import Settings
from containerboot.tailscale.tailnet import State
from containerboot.tailscale.watchdog import tunnel_is_bare

EXIT_GRACE_SECONDS = 0.5
_STATES = {
    State.NoState: "the node has not reached the control server yet",
    State.InUseOtherUser: "tailscaled is in use by another user",
    State.NeedsMachineAuth: "the device awaits approval. Approve it in the admin console",
    State.Stopped: "the node was stopped with `tailscale down`. Run `tailscale up`, or restart the container",
    State.Starting: "the node is still connecting",
}


async def why_dead(parts: Parts, lasting: Lasting) -> str:
    """Empty while /livez is 200. Restarting the container would not end a wait, or speed up our own restart."""
    life = lasting.life
    if life.bus.tailnet.value is None:
        return ""
    reason = await life.status_call.why_dead(has_secret=parts.secret is not None)
    if reason and lasting.daemon:
        await lasting.daemon.exit(EXIT_GRACE_SECONDS)  # One that crashes drops the request before it is seen to end.
    return reason if lasting.life is life and lasting.live_daemon else ""


def why_not_running(settings: Settings, life: Life) -> str:
    tailnet = life.bus.tailnet.value
    if tailnet is None:
        return "tailscaled is not up yet"
    if node := tailnet.running_node:
        return "" if node.addresses else "the node has no tailnet address"
    if tailnet.rate_limit:
        return "the control server has put the login off, and tailscaled tries again by itself"
    if not tailnet.is_logged_out:
        return _STATES.get(tailnet.state, "the node has no tailnet address")
    if settings.config_dir:
        return "the node is logged out. Put a valid AuthKey in the config file"
    if life.is_logged_in and tailnet.prefs.is_off_by_hand:
        return "the node is logged out, by `tailscale logout`. Run `tailscale up`, or restart the container"
    return "the node is logged out. Set TS_AUTHKEY, or open the login URL in the log"


def why_unhealthy(settings: Settings, lasting: Lasting) -> str:
    """Empty while /healthz is 200. The Secret and the control server play no part."""
    if reason := why_not_running(settings, lasting.life):
        return reason
    return next((why for _, why in _lacks(settings, lasting)), "")


def _lacks(settings: Settings, lasting: Lasting) -> Iterator[tuple[Topic, str]]:
    """What a running node still needs to be healthy."""
    if (node := lasting.life.bus.node.value) and tunnel_is_bare(settings, node):
        yield Topic.DAEMON, "tailscaled has not given its tunnel an address"
    if lasting.life.firewall.value is None:
        yield Topic.FIREWALL, "forwarding is not set up yet"
    if settings.kill_switch and not lasting.rules_in_place.value:
        yield Topic.KILL_SWITCH, "the kill switch's rules are being put back"
    if settings.kill_switch and lasting.life.exit_node_fault.value:
        yield Topic.ROUTE, lasting.life.exit_node_fault.value
    if settings.cert_dir and not lasting.has_certificate_files.value:
        yield Topic.CERT_DIR, f"tls.crt and tls.key are not in {settings.cert_dir} yet"


def probe_failures(settings: Settings, lasting: Lasting) -> Iterator[str]:
    """Tailscale's meaning of ready. A trouble that every replica shares must not stop a rollout."""
    life = lasting.life
    if reason := why_unhealthy(settings, lasting):
        yield f"netmap: {reason}"
    if not settings.serves:
        return
    served, missing = life.served.value, life.missing_certificates.value
    if not (lasting.serve.value.condition is Condition.ABSENT or (served and served.was_applied)):
        yield "serve: the serve config is not applied yet"
    elif served and missing is None:
        yield "certs: they are not checked yet"
    elif missing:
        yield f"certs: {len(missing)} missing, such as the one for {min(missing)}"


def secret_state(parts: Parts, lasting: Lasting) -> str:
    if parts.secret is None:
        return ""
    if not parts.secret.writable:
        return "read-only" if parts.secret.is_checked else "behind"
    return "current" if lasting.life.claimed.value == current_claims(parts, lasting) else "behind"


def waiting(parts: Parts, lasting: Lasting) -> list[Trouble]:
    """Why a plain /readyz is 503: known troubles, and then whatever is undone that none of them explains."""
    troubles = lasting.all_troubles()
    explained = {trouble.topic for trouble in troubles}
    undone = _undone(parts, lasting)
    return troubles + [Trouble(topic, "", why, since, topic) for topic, why, since in undone if topic not in explained]


def _undone(parts: Parts, lasting: Lasting) -> Iterator[tuple[Topic, str, float]]:
    settings, life = parts.settings, lasting.life
    node, since = life.bus.node.value, life.bus.node.changed_at
    if lasting.stopping.value:
        yield Topic.SHUTDOWN, "the container is stopping", lasting.stopping.changed_at
    if (reason := why_not_running(settings, life)) or node is None:
        yield Topic.NODE, reason, since
        return
    yield from ((topic, why, since) for topic, why in _lacks(settings, lasting))
    if settings.serves and not (life.served.value and life.served.value.was_applied):
        yield Topic.SERVE, "the serve config is not applied yet", since
    elif settings.serves and life.missing_certificates.value is None:
        yield Topic.CERTIFICATES, "certificates are not checked yet", since
    if not all(schedule.certificate.next_attempt for schedule in lasting.certificates.value.values()):
        yield Topic.CERTIFICATE, "a certificate is not obtained yet", lasting.certificates.changed_at
    if lasting.config.value.value != life.loaded_config.value:
        yield (
            Topic.CONFIG,
            "tailscaled has not loaded the newest config file yet",
            max(since, lasting.config.changed_at),
        )
    if not settings.state_is_in_memory and life.stored_id.value != node.id:
        yield Topic.IDENTITY, "the login is not known to be stored yet", since
    if secret_state(parts, lasting) == "behind":
        yield Topic.SECRET, "the state Secret is not current yet", max(life.firewall.changed_at, life.served.changed_at)
