"""The loops of one life, each given what it uses. Those that a mode lacks are never imported."""

import asyncio
import os
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from containerboot.base.converge import converge
from containerboot.base.troubles import Troubles
from containerboot.features.state import Store, StoredLoginApplier, read_state_file
from containerboot.forward.apply import FirewallApplier
from containerboot.run.loops import Loop, Stored, keep, until_stopping
from containerboot.run.serving import serve_loops
from containerboot.run.stores import Lasting, Parts
from containerboot.settings.flags import daemon_flag

if TYPE_CHECKING:
    from containerboot.kube.plan import Claims

STATE_FILE_AUDIT_SECONDS = 60
UNHURRIED_SECONDS = 0.25  # What traffic does not need is loaded after it flows.


def node_loops(parts: Parts, lasting: Lasting, reset: asyncio.Task[Stored]) -> Iterator[Loop]:
    """None of these waits for the API server, unless its record is there."""
    yield from _forward_loops(parts, lasting)
    yield from serve_loops(parts, lasting, reset)
    yield partial(_give_notices, parts, lasting)
    if parts.settings.config_dir:
        from containerboot.features.config_file import ConfigApplier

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
        yield partial(until_stopping, lasting, keep(lasting, applier))


async def _give_notices(parts: Parts, lasting: Lasting) -> None:
    await asyncio.sleep(UNHURRIED_SECONDS)
    from containerboot.run.noticing import keep_noticing

    await keep_noticing(parts, lasting)


def _forward_loops(parts: Parts, lasting: Lasting) -> Iterator[Loop]:
    settings, life, tables = parts.settings, lasting.life, parts.tables
    if not settings.userspace:
        from containerboot.features.kernel_mode import ForwardingApplier

        yield keep(lasting, ForwardingApplier(settings, life.bus.prefs, lasting.commit))
    firewall = FirewallApplier(
        settings,
        tables if settings.has_rules else None,
        life.troubles,
        tailnet=life.bus.tailnet,
        ingress=lasting.ingress,
        egress=lasting.egress,
        backends=lasting.backends,
        targets=lasting.targets,
        commit=lasting.commit,
        receipt=life.firewall,
    )
    yield keep(lasting, firewall)
    if any(word.target_name for word in (*settings.serve_words, *settings.udp_words)):
        from containerboot.features.serve_words.targets import follow_targets

        yield partial(follow_targets, settings, life.bus.node, lasting.targets, life.troubles, lasting.notices)
    if settings.kill_switch:
        from containerboot.features.kill_switch.feature import release_apps
        from containerboot.tailscale.exit_node import watch_exit_node

        yield partial(watch_exit_node, parts.api, life.bus.prefs, life.exit_node_fault)
        yield partial(release_apps, lasting.rules_in_place, life.exit_node_fault)
    if settings.has_rules:
        from containerboot.forward.flows import FlowsApplier

        # Its troubles are only logged: new flows work, so they are no reason to be unready.
        flows = FlowsApplier(lasting.commit, lasting.flows_follow)
        yield partial(converge, flows, Troubles(), lasting.tallies[flows.topic])
    if tables:
        from containerboot.forward.daemon_audit import audit_daemon

        async def tidy() -> None:
            await life.firewall.known()  # Traffic may need an earlier run's rules until then.
            await tables.remove_leftovers(settings.tunnel, life.troubles, has_rules=settings.has_rules)

        async def audit() -> None:
            await life.firewall.known()
            guess = lasting.restarted_for_missing_rules
            await audit_daemon(settings, tables, life.bus.tailnet, life.stored_id, guess, life.troubles)

        yield partial(until_stopping, lasting, tidy)
        yield partial(until_stopping, lasting, audit)


def state_loops(parts: Parts, lasting: Lasting, stored: Stored) -> Iterator[Loop]:
    """Those that read or write where state is kept."""
    settings, life = parts.settings, lasting.life
    if not settings.state_is_in_memory:
        store = _state_store(parts)
        yield keep(
            lasting,
            StoredLoginApplier(parts.api, life.bus.node, life.stored_id, store, lasting.readiness_asked_at, settings),
        )
    if secret := parts.secret:
        from containerboot.features.state_secret import SecretApplier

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
            readiness_asked_at=lasting.readiness_asked_at,
        )

        async def report_once_allowed() -> None:
            await secret.await_patch_permission(lasting.readiness_asked_at)
            await keep(lasting, applier)()  # Its first patch has all our keys, so it also does the reset's work.

        yield report_once_allowed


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
        https_endpoint=served.https_endpoint if served and parts.settings.serves else None,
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
        from containerboot.features.state_secret import AUDIT_SECONDS

        return Store(f"Secret {parts.secret.name}", parts.secret.keys, parts.secret.keys_for_audit, AUDIT_SECONDS)
    if _keeps_state_as_told(parts) and not parts.settings.kube_secret:
        path = os.path.join(parts.settings.state_dir, "tailscaled.state")
        return Store(path, partial(read_state_file, path), partial(read_state_file, path), STATE_FILE_AUDIT_SECONDS)
    return Store("its state", cannot_be_judged, cannot_be_judged, STATE_FILE_AUDIT_SECONDS)
