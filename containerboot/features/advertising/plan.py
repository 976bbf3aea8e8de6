"""Which Services to advertise."""

from collections.abc import Set

from msgspec import Struct

from containerboot.serve.plan import Served


class ServicesWish(Struct, frozen=True):
    """What the serve config and failover ask for. With neither, the pref is not ours to touch."""

    offered: frozenset[str] = frozenset()
    ended: frozenset[str] = frozenset()  # No longer served, not to be advertised, or left to another replica.


def wish_for(served: Served, left_to_siblings: frozenset[str]) -> ServicesWish:
    held_back = served.config.unadvertised | left_to_siblings
    return ServicesWish(frozenset(served.config.services) - held_back, served.dropped | held_back)


def plan_services(advertised: frozenset[str], wish: ServicesWish) -> frozenset[str]:
    """A serve config with Services replaces the list. One with none only takes out those that have ended."""
    return wish.offered or advertised - wish.ended


def plan_unserved(listed: frozenset[str], admitted: frozenset[str], served: Set[str]) -> frozenset[str]:
    """Return the Services of a config file that must wait. One that was admitted stays for as long as it is listed."""
    return listed - admitted - served
