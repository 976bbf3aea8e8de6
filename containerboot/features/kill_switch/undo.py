"""Taking the kill switch and the resolver's rules away. Many starts only look for old ones, so this is light."""

from contextlib import suppress

from containerboot.base import own_process, sysctls
from containerboot.features.kill_switch.plan import frames_table, kill_switch_table, tables_and_places
from containerboot.features.names.rules import names_places, names_table
from containerboot.forward.nft_query import has_inet_table
from containerboot.settings.model import Settings, sink_link


def may_have_leftovers(settings: Settings) -> bool:
    """Return whether an earlier run's rules could be in this network, and be ours to remove."""
    tunnel = settings.tunnel
    if not own_process.has_capability(own_process.NET_ADMIN):
        return False
    if settings.userspace and sysctls.has_link(tunnel):
        return False  # The rules would be another node's.
    with suppress(OSError), open("/proc/net/ip_tables_names") as tables:
        if "mangle" in tables.read().split():
            return True
    return sysctls.has_link(sink_link(tunnel)) or any(
        map(has_inet_table, (kill_switch_table(tunnel), names_table(tunnel)))
    )


def remove_kill_switch(tunnel: str, *, with_names: bool) -> bool:
    """Remove both layers from both backends, and return whether any part was there. This blocks."""
    from containerboot.features.kill_switch.routes import remove_routes
    from containerboot.forward.netfilter import Iptables, Nftables

    owned = tables_and_places(tunnel)
    names = {names_table(tunnel): names_places(tunnel)} if with_names else {}
    nftables = Nftables()
    was_there = sysctls.has_link(sink_link(tunnel))
    was_there |= nftables.remove(frames_table(tunnel), ())
    for table, places in (owned | names).items():
        was_there |= nftables.remove(table, places) and table in owned
    legacy = Iptables()
    found = {chain for _, chain in legacy.read_if_possible()}
    if ours := [place for places in (owned | names).values() for place in places if place.chain in found]:
        legacy.remove("", ours)
        was_there |= any(place in ours for places in owned.values() for place in places)
    if was_there:
        remove_routes(tunnel)
    return was_there
