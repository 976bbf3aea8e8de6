"""A program that prints the packet count of each rule in one legacy nat chain: `FAMILY CHAIN`.

python-iptables can load only one address family in a process, and may end the process from C.
"""

import sys

import iptc

if __name__ == "__main__":
    table = (iptc.Table6 if sys.argv[1] == "6" else iptc.Table)("nat", autocommit=False)
    print(*(rule.get_counters()[0] for rule in iptc.Chain(table, sys.argv[2]).rules))
