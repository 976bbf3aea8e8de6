"""The packet counts of our legacy nat chains, read by python-iptables.

It can load only one address family in a process, and may end the process from C, so each is read in a fork.
"""

import gc
import marshal
import os
from contextlib import suppress

ChainCounts = dict[tuple[int, str], list[int]]  # By family and chain, in the order of the rules.
_TABLES_IN_USE = {4: "/proc/net/ip_tables_names", 6: "/proc/net/ip6_tables_names"}


def read_legacy_counters() -> ChainCounts:
    """Return the counts that can be read: none without python-iptables. It forks, so the caller has no threads."""
    counts: ChainCounts = {}
    for family, path in _TABLES_IN_USE.items():
        with suppress(OSError, EOFError), open(path) as tables:
            if "nat" in tables.read().split():  # Opening it would otherwise make the kernel load it.
                counts |= _read_in_fork(family)
    return counts


def _read_in_fork(family: int) -> ChainCounts:
    reader, writer = os.pipe()
    with open(reader, "rb") as answer:
        with open(writer, "wb") as output:
            if (child := os.fork()) == 0:
                try:
                    gc.disable()  # A collection would copy every page that is shared with the parent.
                    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
                    output.write(marshal.dumps(_read(family)))
                    output.flush()
                finally:
                    os._exit(0)
        encoded = answer.read()
    os.waitpid(child, 0)
    counts: ChainCounts = marshal.loads(encoded)
    return counts


def _read(family: int) -> ChainCounts:
    import iptc

    table = (iptc.Table6 if family == 6 else iptc.Table)("nat", autocommit=False)
    ours = (chain for chain in table.chains if chain.name.startswith("CB-DNAT"))
    return {(family, chain.name): [rule.get_counters()[0] for rule in chain.rules] for chain in ours}
