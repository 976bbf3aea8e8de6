"""CONTAINERBOOT_KILL_SWITCH: its rules go in before tailscaled starts, and stay when the container has gone."""

import ipaddress
import os
import socket
from contextlib import suppress

import psutil

from containerboot.base import log, programs, sockets
from containerboot.base.addresses import FAMILIES, Address, family, maybe_address
from containerboot.base.errors import Refused, Transient
from containerboot.features.kill_switch import kill_switch_table
from containerboot.features.kill_switch.plan import (
    GROUP,
    KillSwitchRules,
    as_found,
    iptables_chains,
    nft_transaction,
    places,
)
from containerboot.forward.netfilter import Iptables, Nftables
from containerboot.forward.routing_rules import route_around_tunnel
from containerboot.settings.model import Settings

_PR_SET_DUMPABLE = 4


class KillSwitchWriter:
    """Plans, writes and compares the kill switch's rules. Every call blocks."""

    def __init__(self, settings: Settings, backend_name: str) -> None:
        self._settings, self._has_group = settings, False
        backends: list[Iptables | Nftables] = [Iptables(), Nftables()]
        self._backend, self._other = sorted(backends, key=lambda backend: backend.name != backend_name)
        self.in_force: KillSwitchRules | None = None
        self._as_written: object = None
        self._routed: set[Address] = set()

    def install(self) -> None:
        try:
            self._has_group = _join_group()
            self.write(switch := self.plan())
        except Transient as error:
            raise Refused(
                f"CONTAINERBOOT_KILL_SWITCH cannot be put in force with {self._backend.name}: {error}. Set"
                f" TS_DEBUG_FIREWALL_MODE={self._other.name}, or load the missing kernel module on the host."
            ) from None
        try:
            self._other.remove(switch.table, places(switch.tunnel))
        except Transient as error:
            log.warning(f"An earlier run's kill switch stays in {self._other.name}, and may block more: {error}")
        log.info(f"The kill switch is on. Outside the tunnel, only these can be reached: {', '.join(switch.ranges)}")

    def plan(self) -> KillSwitchRules:
        settings = self._settings
        ranges = set(settings.kill_switch.bypass if settings.kill_switch else ())
        for link, addresses in psutil.net_if_addrs().items():
            for each in addresses if link not in ("lo", settings.tunnel) else ():
                # A link-local address has a zone, and needs no route.
                if each.family in (socket.AF_INET, socket.AF_INET6) and each.netmask and maybe_address(each.address):
                    bits = int(ipaddress.ip_address(each.netmask)).bit_count()
                    ranges |= {str(ipaddress.ip_network((each.address, bits), strict=False))} if bits else set()
        if settings.state_secret and settings.api_server and (server := maybe_address(settings.api_server.host)):
            ranges.add(str(ipaddress.ip_network(server)))  # The node's identity is stored there.
        return KillSwitchRules(
            settings.tunnel, kill_switch_table(settings.tunnel), tuple(sorted(ranges)), self._has_group
        )

    def write(self, switch: KillSwitchRules) -> None:
        if isinstance(self._backend, Iptables):
            for each in FAMILIES:
                try:
                    self._backend.own_chains(each, iptables_chains(switch, each))
                except Transient:
                    # With no IPv6 address but link-local ones, nothing of that family can leave.
                    if each == 4 or any(family(subnet) == 6 for subnet in switch.ranges):
                        raise
        else:
            programs.run(["nft", "-f", "-"], "\n".join(nft_transaction(switch)) + "\n")
        self._as_written = as_found(self._backend.read(), switch)
        if self.in_force != switch or self._tunnelled(self._routed):
            route_around_tunnel(switch.ranges)
            # One for which the main table has no route could never be repaired.
            starts = {Address(each.partition("/")[0]) for each in switch.ranges}
            self._routed = {address for address in starts - self._tunnelled(starts) if sockets.source_towards(address)}
        self.in_force = switch

    def is_intact(self) -> bool:
        has_rules = self.in_force and as_found(self._backend.read(), self.in_force) == self._as_written
        return bool(has_rules) and not self._tunnelled(self._routed)

    def _tunnelled(self, addresses: set[Address]) -> set[Address]:
        own = {each.address for each in psutil.net_if_addrs().get(self._settings.tunnel, ())}
        return {address for address in addresses if sockets.source_towards(address) in own}


def _join_group() -> bool:
    """Move to the group that the rules let pass. tailscaled's mark is not on its DNS queries, nor on the CLI's."""
    import ctypes

    before = os.getegid()
    try:
        os.setresgid(GROUP, GROUP, GROUP)
    except OSError:
        log.warning(
            "Without the SETGID capability, the kill switch also stops tailscaled's DNS queries and OAuth logins."
            " Add it, or list the DNS server in CONTAINERBOOT_BYPASS."
        )
        return False
    with suppress(OSError):
        os.setgroups([*{*os.getgroups(), before}])
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0)  # Or tailscaled could not open our copy of its config.
    return True
