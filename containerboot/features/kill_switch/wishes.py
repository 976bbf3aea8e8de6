"""What the prefs and the tailnet's routes mean for the kill switch."""

import ipaddress
from collections.abc import Iterable
from typing import Any

from containerboot.base.addresses import EXIT_ROUTES
from containerboot.tailscale.tailnet import Prefs

MOST_ROUTES = 100  # Taking one out of a range can split that into dozens.


def is_lifted_by(prefs: Prefs) -> bool:
    """Return whether a person has cleared the exit node or run `tailscale down`. A logout may be nobody's wish."""
    return not prefs.logged_out and not (prefs.has_exit_node and prefs.want_running)


def routes_within(bypass: Iterable[str], routes: Iterable[str]) -> tuple[str, ...]:
    """Return the widest of the routes that overlap the bypass."""
    ranges: list[Any] = [*map(ipaddress.ip_network, bypass)]
    networks: Iterable[Any] = (ipaddress.ip_network(each, strict=False) for each in {*routes} - {*EXIT_ROUTES})
    found = [network for network in networks if any(map(network.overlaps, ranges))]
    found.sort(key=lambda network: (network.prefixlen, str(network)))
    return tuple(map(str, found[:MOST_ROUTES]))
