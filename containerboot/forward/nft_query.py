"""Questions to nftables over netlink, which spare most starts and audits a run of `nft`."""

import os
from contextlib import suppress

from containerboot.forward.netlink import ask, pack, unpack

BYTES_TABLE = "containerboot_bytes"  # It only counts.
INET = 1
_TABLE_NAME = _GENERATION = 1
_GET_TABLE = 0xA01
_GET_GENERATION = 0xA10


def nft_generation() -> bytes:
    """Return a number that rises with every change to any table, or nothing if nftables does not answer."""
    with suppress(OSError):
        for answer in ask(_GET_GENERATION, 0):
            return unpack(answer)[_GENERATION]
    return b""


def nft_is_unused() -> bool:
    """Return whether nftables is known to have no say in traffic. Running `nft` would load 2 MiB of libraries."""
    with suppress(OSError):
        names = (unpack(answer)[_TABLE_NAME] for answer in ask(_GET_TABLE, 0, for_all=True))
        return all(name.startswith(BYTES_TABLE.encode()) for name in names)
    return False


def has_inet_table(name: str) -> bool:
    with suppress(OSError):
        return bool(list(ask(_GET_TABLE, INET, pack({_TABLE_NAME: os.fsencode(name)[:255] + b"\0"}))))
    return False
