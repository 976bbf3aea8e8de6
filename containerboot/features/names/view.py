"""From what tailscaled has said to the resolver's view of the node."""

import re
from collections.abc import Iterable
from contextlib import suppress

from containerboot.base.addresses import EXIT_ROUTES, Endpoint, family, maybe_address, parse_endpoint
from containerboot.features.names.marks import DNS_PORT, TAILSCALE_RESOLVERS
from containerboot.features.names.plan import Tunnel, View
from containerboot.features.names.wire import Name, as_name
from containerboot.tailscale.localapi import ExitNode
from containerboot.tailscale.tailnet import Dns, Node, Resolver, Tailnet

TAILSCALES_DOMAINS = ("tailscale.com", "tailscale.io")


def next_view(before: View, tailnet: Tailnet | None, exit_node: ExitNode | None) -> View:
    """While the node does not run, its prefs may be defaults, so what was last known of them stays."""
    node = tailnet.running_node if tailnet else None
    if not (tailnet and node):
        return before._replace(tailscaled=None, tunnel=None)
    prefs = tailnet.prefs
    dns = tailnet.dns or Dns()
    families = {*map(family, node.addresses)}
    has_way_out = exit_node and exit_node.id == prefs.exit_node_id and EXIT_ROUTES[0] in (exit_node.routes or ())
    return before._replace(
        accepts_dns=prefs.accepts_dns,
        accepts_routes=prefs.accepts_routes,
        tailscaled=next((each for each in TAILSCALE_RESOLVERS if family(each) in families), None),
        tailnet_domains=_tailnet_domains(node, dns),
        has_tailnet_resolvers=bool(dns.resolvers),
        has_exit_node=prefs.has_exit_node,
        tunnel=_tunnel(exit_node, dns, families) if exit_node and has_way_out else None,
    )


def _tailnet_domains(node: Node, dns: Dns) -> frozenset[Name]:
    domains = {*map(as_name, dns.routes or ()), *(as_name(each.name) for each in dns.extra_records or ())}
    if dns.has_magic_dns:
        own = as_name(node.fqdn)
        domains.add(own[1:] or own)
    return frozenset(domains - {()})


def _tunnel(exit_node: ExitNode, dns: Dns, families: set[int]) -> Tunnel:
    if exit_node.is_wireguard_only or not exit_node.peer_apis:
        return Tunnel(servers=_plain(exit_node.resolvers) or _plain(dns.resolvers) or _plain(dns.fallback_resolvers))
    usable = [each for each in exit_node.peer_apis if family(each.host) in families]
    return Tunnel(peer_apis=tuple(usable[:1]), servers=_plain(dns.fallback_resolvers))


def _plain(resolvers: Iterable[Resolver] | None) -> tuple[Endpoint, ...]:
    """Return those that speak plain DNS."""
    found = []
    for resolver in resolvers or ():
        with suppress(ValueError):
            address = maybe_address(resolver.addr)
            found.append(Endpoint(address, DNS_PORT) if address else parse_endpoint(resolver.addr))
    return tuple(found)


def hosts_of(places: Iterable[str]) -> frozenset[Name]:
    """Return the host of each URL or name."""
    hosts = (re.match(r"(?:\w+://)?(?:[^/]*@)?([^/:]*)", place) for place in places)
    return frozenset(as_name(host[1]) for host in hosts if host) - {()}
