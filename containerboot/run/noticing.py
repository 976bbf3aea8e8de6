"""From what is known to notices, and the looks at the outside that only notices need."""

import asyncio
import socket
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from containerboot.base.converge import until_tick
from containerboot.base.errors import Problem
from containerboot.base.facts import Changes
from containerboot.base.tasks import first_to_end, forever
from containerboot.base.troubles import Kind
from containerboot.run.reporting import certificates, serve_config_shown
from containerboot.run.stores import Lasting, Parts
from containerboot.tailscale import notices as node_notices
from containerboot.tailscale.localapi import Status

if TYPE_CHECKING:
    from containerboot.serve.probe import Prober

PASS_SECONDS = 12
APPROVAL_SECONDS = 5  # An automatic approval, or a new name, takes a moment.
WARNING_SECONDS = 60  # Most of tailscaled's warnings pass by themselves.
LOOK_SECONDS = 600  # It falls together with the Secret's audit.
ANSWER_SECONDS = 2.5
APP_START_SECONDS = 10  # An app starts beside us, or after us.
PROBE_SECONDS = 60


async def keep_noticing(parts: Parts, lasting: Lasting) -> None:
    await first_to_end(_keep_current(parts, lasting), _keep_looking(parts, lasting), _keep_probing(parts, lasting))


async def _keep_current(parts: Parts, lasting: Lasting) -> NoReturn:
    life = lasting.life
    facts = life.bus.node, life.bus.prefs, life.bus.grants, life.served, life.served_by_hand
    while True:
        changes = Changes(*facts, lasting.probes, lasting.expiries)
        update_notices(parts, lasting)
        await changes.wait(until_tick(PASS_SECONDS))


def update_notices(parts: Parts, lasting: Lasting) -> None:
    """While the node is down, what was last known stays."""
    tailnet, report, now = lasting.life.bus.tailnet.value, lasting.notices.report, time.time()
    if not (tailnet and (node := tailnet.running_node)) or lasting.stopping.value:
        return
    prefs, granted = tailnet.prefs, tailnet.grants
    report(Kind.KEY_EXPIRY, node_notices.expiring_key(granted, now))
    report(Kind.ROUTE_APPROVAL, node_notices.unapproved_routes(prefs, granted), APPROVAL_SECONDS)
    report(Kind.EXIT_NODE_APPROVAL, node_notices.unapproved_exit_node(prefs, granted), APPROVAL_SECONDS)
    report(Kind.SERVICE_APPROVAL, node_notices.unapproved_services(prefs, granted), APPROVAL_SECONDS)
    report(Kind.NAME, node_notices.other_name(prefs, node, socket.gethostname()), APPROVAL_SECONDS)
    report(Kind.DAEMON_HEALTH, node_notices.daemon_warnings(tailnet.health, parts.settings.daemon_log), WARNING_SECONDS)
    config, expiries = serve_config_shown(parts, lasting), {each.domain: each.expires for each in certificates(lasting)}
    if config or expiries:
        from containerboot.serve import notices

        ends = {domain: at for domain, at in expiries.items() if at}
        report(Kind.CERTIFICATE_EXPIRY, notices.expiring_certificates(ends, now, parts.settings))
        if config:
            report(Kind.BACKEND, notices.dead_backends(config, lasting.probes.value, parts.settings))
            report(Kind.FUNNEL, notices.closed_funnels(config, granted), APPROVAL_SECONDS)


async def _keep_looking(parts: Parts, lasting: Lasting) -> NoReturn:
    life = lasting.life
    while True:
        changes = Changes(life.served, life.served_by_hand, lasting.readiness_asked_at)
        await _read_served_by_hand(parts, lasting)
        if not parts.settings.cert_share and (config := serve_config_shown(parts, lasting)):
            await _read_expiries(parts, lasting, config.tls_domains())
        await changes.wait(until_tick(LOOK_SECONDS))


async def _keep_probing(parts: Parts, lasting: Lasting) -> NoReturn:
    """A sidecar's log is all that most people read, so a dead backend must show there with nobody asking.

    The operator's Pods have metrics and Events for that, and may serve thousands.
    """
    life = lasting.life
    if not parts.settings.probes_backends or parts.settings.operator_app:
        await forever()
    while True:
        await asyncio.sleep(APP_START_SECONDS)
        changes, backends = Changes(life.served, life.served_by_hand), _backends(parts, lasting)
        while not changes:
            if backends:
                await _prober(parts, lasting).look_at(backends)
            # A database may count empty connections against us, so only web servers are tried again and again.
            backends = {each for each in backends if not each.startswith("tcp://")}
            await changes.wait(until_tick(PROBE_SECONDS) if backends else None)


def _backends(parts: Parts, lasting: Lasting) -> set[str]:
    config = serve_config_shown(parts, lasting)
    return {route.backend for route in config.routes()} if config else set()


def _prober(parts: Parts, lasting: Lasting) -> "Prober":
    from containerboot.serve.probe import Prober

    lasting.prober = lasting.prober or Prober(partial(_backends, parts, lasting), lasting.probes)
    return lasting.prober


async def _read_served_by_hand(parts: Parts, lasting: Lasting) -> None:
    if parts.settings.serves:
        return
    with suppress(Problem):
        raw = await parts.api.serve_config()
        if len(raw) > len("null\n") or lasting.life.served_by_hand.value:
            from containerboot.serve.model import ServeConfig, parse_serve

            lasting.life.served_by_hand.set(await asyncio.to_thread(parse_serve, raw) or ServeConfig({}))


async def _read_expiries(parts: Parts, lasting: Lasting, domains: set[str]) -> None:
    if not domains:
        lasting.expiries.set({})
        return
    from containerboot.serve.cert_expiry import expiries_in, expiries_under

    if not parts.secret:
        lasting.expiries.set(await expiries_under(parts.settings.daemon_directory, domains))
    elif (stored := await parts.secret.keys_for_audit()) is not None:
        lasting.expiries.set(expiries_in(stored, domains))


async def look_now(parts: Parts, lasting: Lasting) -> Status | None:
    """For `status` and /metrics: probe the backends, and give tailscaled's status if it answers in time."""
    life = lasting.life

    async def probe() -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(ANSWER_SECONDS):
                await _read_served_by_hand(parts, lasting)
                if parts.settings.probes_backends and _backends(parts, lasting):
                    await _prober(parts, lasting).ask()

    if life.bus.tailnet.value is None:
        return None
    status, _ = await asyncio.gather(life.status_call.result(ANSWER_SECONDS), probe())
    update_notices(parts, lasting)
    return status if isinstance(status, Status) else None
