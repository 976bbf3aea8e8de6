"""CONTAINERBOOT_KILL_SWITCH."""

import os
import socket
import struct
from contextlib import suppress

from containerboot.base import host
from containerboot.forward.nft_query import (
    _GENERATION,
    _GET_GENERATION,
    _GET_TABLE,
    _INET,
    _NETLINK_NETFILTER,
    _TABLE,
    _TABLE_NAME,
    _ask,
    nft_generation,
)
from containerboot.settings.model import DEFAULT_TUNNEL, Settings


def kill_switch_table(tunnel: str) -> str:
    return "containerboot_guard" if tunnel == DEFAULT_TUNNEL else f"containerboot_guard-{tunnel}"


def may_have_old_kill_switch(settings: Settings) -> bool:
    """Whether an earlier run's kill switch could be in this network, and ours to remove."""
    if not host.has_capability(host.NET_ADMIN):
        return False
    if settings.userspace and host.has_link(settings.tunnel):
        return False  # It would be another node's.
    with suppress(OSError), open("/proc/net/ip_tables_names") as tables:
        if "mangle" in tables.read().split():
            return True
    name = os.fsencode(kill_switch_table(settings.tunnel))[:255] + b"\0"
    attribute = struct.pack("HH", 4 + len(name), _TABLE_NAME) + name + bytes(-len(name) % 4)
    return bool(_ask(_GET_TABLE, _INET, attribute, _TABLE))
