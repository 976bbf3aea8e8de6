"""Taking an earlier run's kill switch away. Many starts only look for one, so this is kept apart and light."""

from containerboot.base import log, programs
from containerboot.base.addresses import FAMILIES
from containerboot.base.errors import Transient
from containerboot.base.helper import Helper
from containerboot.forward.guard_rules import places
from containerboot.forward.netfilter import Backend, Iptables, Nftables
from containerboot.forward.traces import guard_table

NETLINK_SECONDS = 30


def route_around_tunnel(ranges: tuple[str, ...]) -> None:
    """An exit node's routes take the local subnets too."""
    helper = Helper("containerboot.forward.netlink", "pyroute2", NETLINK_SECONDS)
    try:
        helper.call("route_by_main_table", ranges)
    finally:
        helper.stop()


def remove_rules(backend: Backend, tunnel: str) -> bool:
    if isinstance(backend, Iptables):
        removed = [backend.own_chains(each, {place: [] for place in places(tunnel)}) for each in FAMILIES]
        return any(removed)
    if found := any(table == f"inet {guard_table(tunnel)}" for table, _ in backend.read()):
        programs.run(["nft", "delete", "table", "inet", guard_table(tunnel)])
    return found


def remove_guard(tunnel: str) -> None:
    for backend in (Iptables(), Nftables()):
        try:
            if remove_rules(backend, tunnel):
                route_around_tunnel(())
                log.info("Removed the kill switch of an earlier run, since CONTAINERBOOT_KILL_SWITCH is not set")
        except Transient as error:
            log.debug(f"No {backend.name} kill switch to remove: {error}")
