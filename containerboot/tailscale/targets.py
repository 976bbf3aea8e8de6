"""Why tailscaled has no route to a target, as far as its peers show."""

import ipaddress
from collections.abc import Mapping, Sequence

from containerboot.base.addresses import EXIT_ROUTES, Address
from containerboot.tailscale.localapi import PeerStatus


def why_unrouted(
    names: Mapping[Address, str], peers: Sequence[PeerStatus], *, accepts_routes: bool
) -> tuple[dict[str, str], dict[str, str]]:
    """Return, by forward, the causes that the peers show, and the targets that no peer accounts for."""
    owners = {address: peer for peer in peers for address in peer.addresses or ()}
    routers = {
        ipaddress.ip_network(route, strict=False): peer
        for peer in peers
        for route in peer.routes or ()
        if route not in EXIT_ROUTES and route.partition("/")[0] not in owners
    }
    lengths = sorted({(network.version, network.prefixlen) for network in routers}, reverse=True)
    known = {}
    unknown = {}
    for address, name in names.items():
        target = f"The target {address}" + ("" if name.startswith("TS_") else f" of {name}")
        version = ipaddress.ip_address(address).version
        around = (ipaddress.ip_network((address, bits), strict=False) for kind, bits in lengths if kind == version)
        route = next(filter(routers.__contains__, around), None)
        peer = owners.get(address) or (routers[route] if route else None)
        if peer is None:
            unknown[name] = (
                f"{target} has no route: no peer that this node may see has that address or routes it. Correct the"
                " address, or let this node reach it in the tailnet's policy."
            )
        elif peer.expired:
            known[name] = (
                f"{target} is cut off, since the key of {peer.shown_name} has expired. Log that device in again."
            )
        elif address not in owners and not accepts_routes:
            known[name] = (
                f"{target} lies behind the route {route} of {peer.shown_name}, and this node does not accept routes."
                " Give it --accept-routes; under the operator, set tailscale.acceptRoutes in its ProxyClass."
            )
    return known, unknown
