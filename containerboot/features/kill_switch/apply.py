"""Writing and comparing both layers of the kill switch. They go in before tailscaled, and outlast the container."""

import ipaddress
import os
import re
import socket
from collections.abc import Iterator
from contextlib import suppress

import psutil

from containerboot.base import files, host, log, sysctls
from containerboot.base.addresses import Address, host_prefix, maybe_address
from containerboot.base.errors import Refused, Transient
from containerboot.features.kill_switch.plan import GROUP, KillSwitchRules, guard_rules, sink_link, tables_and_places
from containerboot.features.kill_switch.routes import RouteWatch, loosen_path_filter, write_routes
from containerboot.forward.group_keeper import GroupKeeper
from containerboot.forward.netfilter import Iptables, Nftables
from containerboot.settings.kill_switch import ON_THE_HOST
from containerboot.settings.model import Settings

_PR_SET_DUMPABLE = 4


class KillSwitchWriter:
    """Every call blocks."""

    def __init__(self, settings: Settings, backend_name: str) -> None:
        self._settings = settings
        self._has_group = False
        backends: list[Iptables | Nftables] = [Iptables(), Nftables()]
        self.backend, self._other = sorted(backends, key=lambda backend: backend.name != backend_name)
        self.keeper = GroupKeeper(self.backend)
        self._watch = RouteWatch(settings.tunnel)
        self._in_firewall: KillSwitchRules | None = None
        self._in_routes: KillSwitchRules | None = None
        server = settings.api_server.host.strip("[]") if settings.state_secret and settings.api_server else ""
        address = maybe_address(server)
        self.api_server_name = "" if address else server
        self.api_addresses = frozenset([address] if address else ())  # The node's identity is stored there.
        self._name_servers = _name_servers() if self.api_server_name else ()

    def install(self) -> None:
        if sysctls.is_hosts_network():
            log.warning(ON_THE_HOST)
            log.flush(1)  # The rules may cut off whoever reads the log.
        try:
            self._has_group = _join_group()
            self.write(switch := self.plan())
        except Transient as error:
            raise Refused(
                f"CONTAINERBOOT_KILL_SWITCH cannot be put in force with {self.backend.name}: {error}. Set"
                f" TS_DEBUG_FIREWALL_MODE={self._other.name}, or load the missing kernel module on the host."
            ) from None
        try:
            for table, places in tables_and_places(switch.tunnel).items():
                self._other.remove(table, places)
        except Transient as error:
            log.warning(f"An earlier run's kill switch stays in {self._other.name}, and may block more: {error}")
        log.info(f"The kill switch is on. Outside the tunnel, only these can be reached: {', '.join(switch.ranges)}")

    def plan(self) -> KillSwitchRules:
        settings = self._settings
        subnets = {*map(host_prefix, self.api_addresses), *_own_subnets(settings.tunnel)}
        bypass = settings.kill_switch.ranges if settings.kill_switch else ()
        return KillSwitchRules(settings.tunnel, tuple(sorted(subnets)), bypass, self._has_group, self._name_servers)

    def write(self, switch: KillSwitchRules) -> bool:
        """Write each layer that is not known to be as planned, and return whether both are now."""
        try:
            if self._in_firewall != switch:
                self._in_firewall = None
                if self.keeper.write(guard_rules(switch)):
                    self._in_firewall = switch
        finally:  # A layer that fails must not keep the other out.
            if self._in_routes != switch:
                write_routes(switch)
                self._in_routes = switch
        self._loosen_path_filter()
        return self._in_firewall == switch

    def is_intact(self) -> bool:
        """Compare both layers with what was written. Only the routes are mended here, and the rest by `write`."""
        reading = self.keeper.read()
        if self._in_firewall and not self.keeper.is_intact(guard_rules(self._in_firewall), reading):
            self._in_firewall = None
        if not self._in_firewall:
            return False
        if self._watch.has_heard_of_loss() and (switch := self._in_routes):
            self._in_routes = None
            if write_routes(switch):
                return False
            self._in_routes = switch
        self._loosen_path_filter()
        return bool(self._in_routes)

    def _loosen_path_filter(self) -> None:
        for link in loosen_path_filter(self._settings.tunnel):
            log.info(f"Set rp_filter to 2 on {link}. With an exit node, 1 would drop all that comes from afar.")


def _own_subnets(tunnel: str) -> Iterator[str]:
    """Yield the subnets of the container's own links."""
    for link, addresses in psutil.net_if_addrs().items():
        if link in ("lo", tunnel, sink_link(tunnel)):
            continue
        for address in addresses:
            if address.family not in (socket.AF_INET, socket.AF_INET6) or not address.netmask:
                continue
            if not maybe_address(address.address):
                continue  # A link-local address has a zone, and needs no route.
            prefix_length = int(ipaddress.ip_address(address.netmask)).bit_count()
            if prefix_length:
                yield str(ipaddress.ip_network((address.address, prefix_length), strict=False))


def _name_servers() -> tuple[Address, ...]:
    """Return the container's DNS servers, without those on loopback, and tailscaled's own."""
    listed: list[bytes] = []
    with suppress(Refused):
        listed = re.findall(rb"(?m)^\s*nameserver\s+([0-9a-fA-F.:]+)", files.read_file(host.RESOLV_CONF) or b"")
    addresses = filter(None, (maybe_address(each.decode()) for each in listed))
    return tuple(each for each in addresses if not each.startswith(("127.", "::1", "100.100.100.100", "fd7a:115c:")))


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
