"""Writing and comparing both layers of the kill switch. They go in before tailscaled, and outlast the container."""

from collections.abc import Set
from typing import NamedTuple

from containerboot.base import log, sysctls
from containerboot.base.addresses import Address, Endpoint, host_prefix, maybe_address, without_ranges
from containerboot.base.errors import Transient
from containerboot.features.kill_switch import network
from containerboot.features.kill_switch.plan import KillSwitchRules, frame_rules, guard_rules, tables_and_places
from containerboot.features.kill_switch.routes import RouteWatch, loosen_path_filter, write_routes
from containerboot.features.kill_switch.undo import remove_kill_switch
from containerboot.features.names.rules import names_places, names_table
from containerboot.forward.group_keeper import GroupKeeper
from containerboot.forward.netfilter import Iptables, Nftables
from containerboot.settings.model import Settings


class Circumstances(NamedTuple):
    """What the rules depend on, beside the settings and the container's links."""

    allows_lan: bool
    has_exit_node: bool = False  # tailscaled runs, and has one in its prefs.
    api_addresses: frozenset[Address] = frozenset()  # The node's identity is stored there.
    tailnet_routes: tuple[str, ...] = ()  # Those that overlap the bypass.


class KillSwitchWriter:
    """Every call blocks."""

    def __init__(
        self, settings: Settings, backend_name: str, free_group: int | None, dns_servers: tuple[str, ...] | None
    ) -> None:
        """`dns_servers` may be asked directly. It is None if there is no resolver, and so no rule on DNS."""
        self.free_group = free_group
        self.was_open = True  # Flows may be older than the rules.
        self._settings = settings
        self._dns_servers = dns_servers
        backends: list[Iptables | Nftables] = [Iptables(), Nftables()]
        self.backend, self.other = sorted(backends, key=lambda backend: backend.name != backend_name)
        self.keeper = GroupKeeper(self.backend)
        self._frames = None if sysctls.is_hosts_network() else GroupKeeper(Nftables())
        self._watch = RouteWatch(settings.tunnel)
        self._in_firewall: KillSwitchRules | None = None
        self._in_routes: KillSwitchRules | None = None
        self._older_ports: frozenset[int] | None = None  # None while the network is open.
        server = settings.api_server.host.strip("[]") if settings.state_secret and settings.api_server else ""
        self.api_address = maybe_address(server)
        self.api_server_name = "" if self.api_address else server

    def install(self, *, allows_lan: bool) -> Circumstances:
        """Write both layers for the first time, or raise Transient."""
        tunnel = self._settings.tunnel
        found = self.find_api_servers({self.api_address} if self.api_address else set())
        circumstances = Circumstances(allows_lan, api_addresses=found)
        if guard_rules(KillSwitchRules(tunnel, (), (), None)).chains_in(self.keeper.read(), self.backend.name):
            self.was_open = False
            self._older_ports = frozenset()
        switch = self.plan(circumstances)
        try:
            self._write_frame_rules(switch)
        except Transient as error:
            log.debug(f"nftables has no egress hook here: {error}")
            log.info("The kill switch cannot stop raw frames on this kernel, so drop the app's NET_RAW capability")
            self._frames = None
        self.write(switch)
        try:
            for table, places in (tables_and_places(tunnel) | {names_table(tunnel): names_places(tunnel)}).items():
                self.other.remove(table, places)
        except Transient as error:
            log.warning(f"An earlier run's kill switch stays in {self.other.name}, and may block more: {error}")
        reachable = (
            f"only these can be reached: {', '.join(switch.ranges)}" if switch.ranges else "nothing can be reached"
        )
        log.info(f"The kill switch is on. Outside the tunnel, {reachable}")
        return circumstances

    def find_api_servers(self, addresses: Set[Address]) -> frozenset[Address]:
        """Return these addresses of the API server, and those that connections to them really go to."""
        port = self._settings.api_server.port if self._settings.api_server else 0
        return frozenset(addresses).union(*(network.real_addresses(Endpoint(each, port)) for each in addresses))

    def plan(self, now: Circumstances) -> KillSwitchRules:
        settings = self._settings
        own = sorted(network.own_addresses(settings.tunnel))
        subnets = {*map(host_prefix, now.api_addresses), *(each.subnet for each in own if now.allows_lan)}
        if self._older_ports is None:
            self._older_ports = network.open_client_ports()
        elif self._older_ports:
            self._older_ports &= network.open_client_ports()
        proxy_ports = {port for each in settings.proxy_listeners if (port := each.rpartition(":")[2]).isdecimal()}
        api_port = settings.api_server.port if settings.api_server else 0
        return KillSwitchRules(
            tunnel=settings.tunnel,
            subnets=tuple(sorted(subnets)),
            bypass=without_ranges(settings.bypass.ranges, now.tailnet_routes),
            free_group=self.free_group,
            own_addresses=tuple(each.address for each in own),
            own_subnets=tuple(each.subnet for each in own),
            links=tuple(sorted({each.link for each in own if network.can_name_in_a_rule(each.link)})),
            api_servers=tuple(Endpoint(each, api_port) for each in sorted(now.api_addresses)),
            has_resolver=self._dns_servers is not None,
            dns_servers=self._dns_servers or (),
            closed_ports=()
            if now.has_exit_node
            else tuple(sorted(port for port in map(int, proxy_ports) if 0 < port < 2**16)),
            older_ports=network.as_port_ranges(self._older_ports),
        )

    def write(self, switch: KillSwitchRules) -> bool:
        """Write each layer that is not known to be as planned, and return whether both are now."""
        try:
            if self._in_firewall != switch:
                self._in_firewall = None
                if self.keeper.write(guard_rules(switch)) and self._write_frame_rules(switch):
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
        switch = self._in_firewall
        if not (switch and self.keeper.is_intact(guard_rules(switch), reading) and self._has_frame_rules(switch)):
            self._in_firewall = None
            return False
        if self._watch.has_heard_of_loss() and (switch := self._in_routes):
            self._in_routes = None
            if write_routes(switch):
                return False
            self._in_routes = switch
        self._loosen_path_filter()
        return bool(self._in_routes)

    def remove(self) -> None:
        self._in_firewall = self._in_routes = self._older_ports = None
        self.was_open = True
        remove_kill_switch(self._settings.tunnel, with_names=False)
        self.keeper.read()

    @property
    def in_force(self) -> KillSwitchRules | None:
        return self._in_firewall

    def _write_frame_rules(self, switch: KillSwitchRules) -> bool:
        return not self._frames or self._has_frame_rules(switch) or self._frames.write(frame_rules(switch))

    def _has_frame_rules(self, switch: KillSwitchRules) -> bool:
        return not self._frames or self._frames.is_intact(frame_rules(switch), self._frames.read())

    def _loosen_path_filter(self) -> None:
        for link in loosen_path_filter(self._settings.tunnel):
            log.info(f"Set rp_filter to 2 on {link}. With an exit node, 1 would drop all that comes from afar.")
