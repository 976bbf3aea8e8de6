"""The loops of one life, each given what it uses. Those that a mode lacks are never imported."""

import asyncio
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from containerboot.base.converge import Applier, converge
from containerboot.base.tasks import Job, first_to_end
from containerboot.forward.apply import FirewallApplier
from containerboot.run.stores import Lasting, Parts
from containerboot.settings.flags import daemon_flag
from containerboot.tailscale.identity import IdentityApplier, Store, read_state_file

if TYPE_CHECKING:
    from containerboot.kube.plan import Claims

STATE_FILE_AUDIT_SECONDS = 60
UNHURRIED_SECONDS = 0.25  # What traffic does not need is loaded after it flows.


Loop = Callable[[], Job]


async def until_stopping(lasting: Lasting, loop: Loop) -> None:
    """For a loop that would undo the drain, or start tailscaled again."""
    await first_to_end(loop(), lasting.stopping.until(bool))


def _keep(lasting: Lasting, applier: Applier[Any]) -> Loop:
    return partial(converge, applier, lasting.life.troubles, lasting.tallies[applier.topic])


def node_loops(parts: Parts, lasting: Lasting) -> Iterator[Loop]:
    """None of these waits for the API server."""
    yield from _forward_loops(parts, lasting)
    yield from _serve_loops(parts, lasting)
    yield partial(_give_notices, parts, lasting)
    if parts.settings.config_dir:
        from containerboot.tailscale.config import ConfigApplier

        assert lasting.daemon
        applier = ConfigApplier(
            parts.api,
            parts.prepared.config_path,
            lasting.daemon.process.config_copy,
            lasting.config,
            lasting.life.bus.node,
            lasting.life.loaded_config,
            lasting.accepted_config,
            parts.secret.keys if parts.secret and _keeps_state_as_told(parts) else None,
        )
        yield partial(until_stopping, lasting, _keep(lasting, applier))


async def _give_notices(parts: Parts, lasting: Lasting) -> None:
    await asyncio.sleep(UNHURRIED_SECONDS)
    from containerboot.run.noticing import keep_noticing

    await keep_noticing(parts, lasting)


def _forward_loops(parts: Parts, lasting: Lasting) -> Iterator[Loop]:
    settings, life, tables = parts.settings, lasting.life, parts.tables
    if not settings.userspace:
        from containerboot.forward.forwarding import ForwardingApplier

        yield _keep(lasting, ForwardingApplier(settings, life.bus.prefs, lasting.commit))
    firewall = FirewallApplier(
        settings,
        tables if settings.has_rules else None,
        life.troubles,
        tailnet=life.bus.tailnet,
        ingress=lasting.ingress,
        egress=lasting.egress,
        backends=lasting.backends,
        commit=lasting.commit,
        receipt=life.firewall,
    )
    yield _keep(lasting, firewall)
    if settings.has_rules and parts.netlink:
        from containerboot.forward.flows import FlowsApplier

        flows = FlowsApplier(parts.netlink, lasting.commit, lasting.flows_follow, lasting.tallies[FlowsApplier.topic])
        yield _keep(lasting, flows)
    if tables:
        from containerboot.forward.audit import audit_daemon

        async def tidy_then_audit() -> None:
            await life.firewall.known()  # Traffic may need an earlier run's rules until then.
            await tables.remove_leftovers(settings.tunnel, has_rules=settings.has_rules)
            guess = lasting.restarted_on_a_guess
            await audit_daemon(
                tables, life.bus.tailnet, life.stored_id, guess, life.troubles, has_rules=settings.has_rules
            )

        yield partial(until_stopping, lasting, tidy_then_audit)


def _serve_loops(parts: Parts, lasting: Lasting) -> Iterator[Loop]:
    settings, life = parts.settings, lasting.life
    if settings.serve_config or settings.auto_advertise:
        from containerboot.serve.apply import ServeApplier

        applier = ServeApplier(
            parts.api,
            life.bus,
            life.troubles,
            file=lasting.serve,
            accepted=lasting.accepted_serve,
            receipt=life.served,
            stored_bytes=life.serve_bytes,
            unlocked_by=[life.loaded_config],
        )
        yield _keep(lasting, applier)
    if settings.auto_advertise:
        from containerboot.serve.advertise import AdvertiseApplier

        yield partial(
            until_stopping, lasting, _keep(lasting, AdvertiseApplier(parts.api, life.served, life.loaded_config))
        )
    if settings.cert_share == "rw" and settings.serve_config:
        from containerboot.serve.certificates import CertificateKeeper

        keeper = CertificateKeeper(parts.api, lasting.certificates, lasting.troubles, lasting.tallies["certificates"])
        yield partial(keeper.keep_all, life.served, life.bus.tailnet, lasting.inquiry)
    if settings.serve_config:
        from containerboot.serve.presence import check_certificates

        yield partial(
            check_certificates,
            parts.api,
            life.bus,
            life.troubles,
            cert_share=settings.cert_share,
            served=life.served,
            schedules=lasting.certificates,
            missing=life.missing_certificates,
            expiries=lasting.expiries,
        )


def state_loops(parts: Parts, lasting: Lasting, stored: Mapping[str, bytes]) -> Iterator[Loop]:
    """Those that read or write where state is kept. `stored` is the Secret as its reset found it."""
    settings, life = parts.settings, lasting.life
    if not settings.state_is_in_memory:
        store, has_file = _state_store(parts), bool(settings.config_dir)
        identity = IdentityApplier(
            parts.api, life.bus.node, life.stored_id, store, lasting.inquiry, has_config_file=has_file
        )
        yield _keep(lasting, identity)
    if secret := parts.writable_secret:
        from containerboot.kube.apply import SecretApplier

        applier = SecretApplier(
            settings,
            parts.prepared.capability,
            secret,
            life.troubles,
            stored=stored,
            claims=partial(current_claims, parts, lasting),
            claims_read=[
                life.bus.node,
                life.stored_id,
                life.firewall,
                life.served,
                life.serve_bytes,
                lasting.has_withdrawn,
            ],
            receipt=life.claimed,
            inquiry=lasting.inquiry,
        )
        yield _keep(lasting, applier)


def current_claims(parts: Parts, lasting: Lasting) -> "Claims":
    from containerboot.kube.plan import Claims

    life = lasting.life
    node, firewall, served = life.bus.node.value, life.firewall.value, life.served.value
    is_stored = node and (parts.settings.state_is_in_memory or life.stored_id.value == node.id)
    is_in_service = node and is_stored and firewall and firewall.node.id == node.id and not lasting.has_withdrawn.value
    return Claims(
        device_id=node.id if node else None,
        in_service=firewall.node if firewall and is_in_service else None,
        ingress=firewall.ingress if firewall else None,
        egress=firewall.egress if firewall else None,
        https_endpoint=served.https_endpoint if served and parts.settings.serve_config else None,
        flags_record=lasting.flags_record.value,
        serve_bytes=life.serve_bytes.value,
    )


def _keeps_state_as_told(parts: Parts) -> bool:
    """False if TS_TAILSCALED_EXTRA_ARGS may have sent it elsewhere."""
    flags = ("state",) if parts.secret else ("state", "statedir")
    return all(daemon_flag(parts.settings.daemon_args, flag) is None for flag in flags)


def _state_store(parts: Parts) -> Store:
    async def cannot_be_judged() -> None:
        return None

    if _keeps_state_as_told(parts) and parts.secret:
        from containerboot.kube.apply import AUDIT_SECONDS

        return Store(f"Secret {parts.secret.name}", parts.secret.keys, parts.secret.keys_for_audit, AUDIT_SECONDS)
    if _keeps_state_as_told(parts) and not parts.settings.kube_secret:
        path = os.path.join(parts.settings.state_dir, "tailscaled.state")
        return Store(path, partial(read_state_file, path), partial(read_state_file, path), STATE_FILE_AUDIT_SECONDS)
    return Store("its state", cannot_be_judged, cannot_be_judged, STATE_FILE_AUDIT_SECONDS)
