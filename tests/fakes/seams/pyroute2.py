"""Stands in for pyroute2, over the files of kernel.py: a real netlink socket would reach the machine's own kernel."""

import os
import sys
from typing import NamedTuple

_FLOWS = "/proc/net/nf_conntrack"
# The one name that is imported from deeper in the package.
sys.modules["pyroute2.netlink.nfnetlink.nfctsocket"] = sys.modules[__name__]


class NetlinkError(Exception):
    code = 0


class NFCTAttrTuple(NamedTuple):
    family: int
    saddr: str
    daddr: str
    proto: int
    sport: int
    dport: int


class AsyncConntrack:
    def __init__(self, nfgen_family):
        pass

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exception):
        pass

    async def entry(self, command, tuple_orig):
        assert command == "del"
        sent = f" src={tuple_orig.saddr} dst={tuple_orig.daddr} sport={tuple_orig.sport} dport={tuple_orig.dport} src="
        with open(_FLOWS) as table:  # noqa: ASYNC230
            kept = [line for line in table if sent not in line]
        with open(_FLOWS, "w") as table:  # noqa: ASYNC230
            table.writelines(kept)


class IPRoute:
    """The default route is by eth0, while that exists."""

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def get_routes(self, family, table):
        return [{"dst_len": 0, "oif": 1}] if os.path.exists("/sys/class/net/eth0") else []

    def get_rules(self, family):
        return [{"table": 52}] if os.path.exists("/run/routing-rules") else []

    def get_links(self, index):
        with open("/sys/class/net/eth0/mtu") as mtu:
            return [{"ifname": "eth0", "mtu": int(mtu.read())}]

    def route(self, command, dst, family):
        assert command == "get"
        is_tailnet = dst.startswith(("100.64.", "fd7a:115c:a1e0:"))
        if not os.path.exists(f"/sys/class/net/{'tailscale0' if is_tailnet else 'eth0'}"):
            raise NetlinkError("Network is unreachable")
        return [{"oif": 2 if is_tailnet else 1}]
