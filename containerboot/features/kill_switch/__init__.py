"""CONTAINERBOOT_KILL_SWITCH: the app's traffic leaves by the exit node or not at all.

It has two layers, each enough alone: the firewall rules of `plan`, and the routes of `routes`. `apply` writes both,
`nat` keeps working what the tunnel would break, `feature` keeps all in force, and `undo` removes an earlier run's.
Every start without the setting loads this file, so it holds only the cheap test for such leftovers.
"""

from contextlib import suppress

from containerboot.base import own_process, sysctls
from containerboot.features.kill_switch.plan import kill_switch_table, sink_link
from containerboot.forward.nft_query import has_inet_table
from containerboot.settings.model import Settings

SHUT_IN = (
    "The kill switch of an earlier run still closes this network, and cannot be removed without NET_ADMIN. Start once"
    " with that capability, or make the container's network anew."
)


def is_shut_in(settings: Settings) -> bool:
    is_anothers = settings.userspace and sysctls.has_link(settings.tunnel)
    return sysctls.has_link(sink_link(settings.tunnel)) and not (
        is_anothers or own_process.has_capability(own_process.NET_ADMIN)
    )


def may_have_old_kill_switch(settings: Settings) -> bool:
    """Return whether an earlier run's kill switch could be in this network, and be ours to remove."""
    if not own_process.has_capability(own_process.NET_ADMIN):
        return False
    if settings.userspace and sysctls.has_link(settings.tunnel):
        return False  # The rules would be another node's.
    with suppress(OSError), open("/proc/net/ip_tables_names") as tables:
        if "mangle" in tables.read().split():
            return True
    return sysctls.has_link(sink_link(settings.tunnel)) or has_inet_table(kill_switch_table(settings.tunnel))
