"""Whether the node is alive, healthy, ready for the kubelet and ready in full, and the Report that says so."""

import asyncio
import os
from collections.abc import Iterator
from typing import NoReturn

from containerboot import __version__
from containerboot.base.converge import TICK_SECONDS, until_tick
from containerboot.base.facts import Fact
from containerboot.base.mounted import Condition
from containerboot.base.troubles import Effect, Lack, Topic, Trouble, notices_among, why_not_ready, why_unhealthy
from containerboot.features.context import Context, DaemonRun
from containerboot.run.report import Backend, Notice, Report, Unready
from containerboot.run.wiring import Features
from containerboot.settings.model import Settings, describe_extras, describe_mode
from containerboot.tailscale.login_advice import why_server_fails
from containerboot.tailscale.tailnet import State, Tailnet
from containerboot.tailscale.watchdog import tunnel_is_bare

EXIT_GRACE_SECONDS = 0.5
PASS_SECONDS = TICK_SECONDS
LASTING_SECONDS = 10
_STATES = {
    State.NoState: "the node has not reached the control server yet",
    State.InUseOtherUser: "tailscaled is in use by another user",
    State.NeedsMachineAuth: "the device awaits approval. Have an admin of the tailnet approve it",
    State.Stopped: "the node was stopped with `tailscale down`. Run `tailscale up`, or restart the container",
    State.Starting: "the node is still connecting",
}


def why_not_running(settings: Settings, tailnet: Tailnet | None, *, was_logged_in: bool = False) -> str:
    if tailnet is None:
        return "tailscaled is not up yet"
    if node := tailnet.running_node:
        return "" if node.addresses else "the node has no tailnet address"
    if tailnet.rate_limit:
        return "the control server has put the login off, and tailscaled tries again by itself"
    if tailnet.login_is_refused:
        return f"the node is logged out, since the control server refused its login: {tailnet.refusal.rstrip('.')}"
    if tailnet.health.login_failure and not tailnet.is_deleted:
        return why_server_fails(tailnet.prefs.control_url, tailnet.health.login_failure)
    if not tailnet.is_logged_out:
        return _STATES.get(tailnet.state, "the node has no tailnet address")
    if settings.config_dir:
        return "the node is logged out. Put a valid AuthKey in the config file"
    if was_logged_in and tailnet.prefs.is_off_by_hand:
        return "the node is logged out, by `tailscale logout`. Run `tailscale up`, or restart the container"
    if sources := " and ".join(each.source for each in settings.login.credentials.values()):
        return f"the node is logged out, and its login with {sources} has had no answer yet"
    return "the node is logged out. Set TS_AUTHKEY, or open the login URL in the log"


class Health:
    def __init__(self, context: Context, current: Fact[DaemonRun], features: Features) -> None:
        self._context = context
        self._settings = context.settings
        self._current = current
        self._features = features
        context.troubles.derive(self._lacks)

    async def why_dead(self) -> str:
        """Return why /livez fails, or nothing. It passes while a restart of the container would not help."""
        run = self._current.value
        if run.bus.tailnet.value is None:
            return "it has not opened its socket" if run.has_booted and run.socket_is_overdue.value else ""
        reason = await run.status_call.why_dead(has_secret=bool(self._settings.state_secret))
        if reason and run.daemon:
            await run.daemon.exit(EXIT_GRACE_SECONDS)  # A crash drops the request before the exit is seen.
        return reason if self._current.value is run and run.live_daemon else ""

    def why_unhealthy(self) -> str:
        """Return why /healthz fails, or nothing. The Secret and the control server play no part."""
        return why_unhealthy(self._context.troubles.current())

    def probe_failures(self) -> Iterator[str]:
        """Yield why the kubelet's readiness probe fails, by Tailscale's meaning of ready.

        That is less than all troubles, since one that every replica shares must not stop a rollout.
        """
        if reason := self.why_unhealthy():
            yield f"netmap: {reason}"
        if not self._settings.serves:
            return
        served = self._current.value.served.value
        missing = self._features.certificates.missing.value
        if not (self._features.serve_file.value.condition is Condition.ABSENT or (served and served.was_applied)):
            yield "serve: the serve config is not applied yet"
        elif served and missing is None:
            yield "certs: they are not checked yet"
        elif missing:
            yield f"certs: {len(missing)} missing, such as the one for {min(missing)}"

    def waiting(self) -> list[Trouble]:
        """Return why a plain /readyz fails."""
        return why_not_ready(self._context.troubles.current())

    async def log_lasting_lacks(self) -> NoReturn:
        while True:
            await asyncio.sleep(until_tick(PASS_SECONDS))
            self._context.troubles.log_lasting_lacks(LASTING_SECONDS)

    def _lacks(self) -> Iterator[Lack]:
        stopping = self._context.stopping
        if stopping.value:
            yield Lack(Topic.SHUTDOWN, "the container is stopping", since=stopping.changed_at)
        run = self._current.value
        reason = why_not_running(self._settings, run.bus.tailnet.value, was_logged_in=run.is_logged_in)
        if reason or not run.bus.node.value:
            yield Lack(Topic.NODE, reason, Effect.UNHEALTHY, since=run.bus.node.changed_at)
            return
        if tunnel_is_bare(self._settings, run.bus.node.value):
            yield Lack(Topic.DAEMON, "tailscaled has not given its tunnel an address", Effect.UNHEALTHY)
        for feature in self._features.all:
            yield from feature.lacks(run)

    def report(self, login_url: str = "") -> Report:
        context = self._context
        settings = self._settings
        run = self._current.value
        tables = self._features.tables
        troubles = context.troubles.current()
        tailnet = run.bus.tailnet.value
        firewall = run.firewall.value
        served = self._features.sites.in_force(run)
        probes = self._features.backends.probes.value
        routes = list(served.routes()) if served else []
        probed = {
            Backend(each.service, each.backend, not probes[each.backend]) for each in routes if each.backend in probes
        }
        return Report(
            version=__version__,
            mode=describe_mode(settings),
            started=context.started,
            pid=os.getpid(),
            daemon_pid=run.live_daemon.process.pid if run.live_daemon else None,
            daemon_restarts=run.restarts,
            state=tailnet.state.name if tailnet else "NotStarted",
            node=run.bus.node.value,
            unhealthy=why_unhealthy(troubles),
            waiting=tuple(map(Unready.of, why_not_ready(troubles))),
            firewall=tables.backend_name if tables else "",
            rules=firewall.rules if firewall else None,
            repairs=context.tallies[Topic.FIREWALL].repairs,
            served=tuple((route.served, route.backend) for route in routes),
            served_services=tuple(sorted(served.services)) if served else (),
            advertised=tuple(sorted(tailnet.prefs.advertised)) if tailnet else (),
            certificates=tuple(self._features.certificates.known()),
            secret_name=settings.state_secret,
            secret_state=self._features.state.secret_state(run),
            routes=(tailnet.prefs.advertise_routes or ()) if tailnet else (),
            notices=tuple(map(Notice.of, notices_among(troubles))),
            daemon_version=run.version,
            key_expires=tailnet.grants.key_expires if tailnet else None,
            login_url=login_url,
            public=tuple(served.public()) if served else (),
            backends=tuple(sorted(probed)),
            extras=describe_extras(settings),
            daemon_runtime=run.daemon.process.runtime if run.daemon else "",
            receive_buffer_bytes=run.receive_buffer_bytes.value,
            small_mtu=self._features.small_mtu.packet_bytes if self._features.small_mtu else None,
        )
