"""tailscaled's own part of the kernel: its rules, its tunnel's address and its routes. Only a start puts them back."""

import asyncio
from typing import NoReturn

from containerboot.base import log, sockets
from containerboot.base.addresses import Address, of_family
from containerboot.base.converge import until_tick
from containerboot.base.errors import Transient
from containerboot.base.facts import Fact
from containerboot.base.troubles import Source, Topic, Troubles
from containerboot.forward.listing import daemon_rule_marks, marks_for_forwarding
from containerboot.forward.tables import AUDIT_SECONDS, Tables
from containerboot.settings.model import Settings
from containerboot.tailscale.process import DaemonEnded
from containerboot.tailscale.tailnet import Node, Tailnet
from containerboot.tailscale.watchdog import tunnel_is_bare

SOURCE = Source(Topic.DAEMON, "rules")
SECOND_LOOK_SECONDS = 1  # tailscaled changes the kernel first, and tells of the new prefs after.
PATIENT_LOOKS = 4  # For a tunnel that is bare again after a restart: on a slow machine it may only be late.
_BARE = "tunnel address"
_ALWAYS_ROUTED = Address("100.100.100.100")


async def audit_daemon(
    settings: Settings,
    tables: Tables,
    tailnet: Fact[Tailnet | None],
    stored_id: Fact[str | None],
    restarted_for_missing_rules: Fact[bool],
    troubles: Troubles,
) -> NoReturn:
    """Ask for a restart of tailscaled if its rules, address or routes have gone, or needed ones never came.

    `restarted_for_missing_rules` outlives tailscaled, so rules that never came cost one restart at most.
    """
    seen: set[str] = set()
    seen_under: object = None
    looks = 0
    while True:
        missing: set[str] = set()
        if (now := tailnet.value) and (node := now.running_node):
            if seen_under != (under := (node.addresses, now.prefs.netfilter_mode, now.prefs.no_snat)):
                seen, seen_under = set(), under
            try:
                present = daemon_rule_marks(await tables.read()) | _tunnel_marks(node)
            except Transient as error:
                log.debug(f"tailscaled's rules cannot be read: {error}")
                present = seen
            seen |= present
            forwards = settings.has_rules or now.prefs.advertise_routes
            missing = seen.union(marks_for_forwarding(now.prefs) if forwards else ()) - present
            if seen.isdisjoint(map(_address_mark, node.addresses)) and tunnel_is_bare(settings, node):
                missing.add(_BARE)
        looks = looks + 1 if missing else 0
        if not missing:
            troubles.set(SOURCE, "")
            restarted_for_missing_rules.set(False)
        elif looks > 1:
            lost, is_guess = ", ".join(sorted(missing)), seen.isdisjoint(missing)
            if is_guess and restarted_for_missing_rules.value and not (_BARE in missing and looks >= PATIENT_LOOKS):
                fix = f"Starting it again did not bring them. For the cause, read {settings.daemon_log}."
            elif stored_id.value is None:
                fix = "Starting it again would make a new device, since its login is not stored. Restart when you can."
            else:
                restarted_for_missing_rules.set(is_guess)
                how = f"has lost part of what it put in the kernel ({lost})"
                raise DaemonEnded("has not set up its tunnel" if _BARE in missing else how, is_repair=True)
            troubles.set(SOURCE, f"The kernel lacks tailscaled's {lost}. {fix}")
        await asyncio.sleep(SECOND_LOOK_SECONDS if looks == 1 else until_tick(AUDIT_SECONDS))


def _tunnel_marks(node: Node) -> set[str]:
    marks = {_address_mark(address) for address in node.addresses if sockets.is_local(address)}
    if sockets.source_towards(_ALWAYS_ROUTED) == of_family(node.addresses, 4):
        marks.add("routes")
    return marks


def _address_mark(address: Address) -> str:
    return f"address {address}"
