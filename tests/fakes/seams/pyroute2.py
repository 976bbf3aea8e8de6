"""Stands in for pyroute2, over the files of kernel.py: a real netlink socket would reach the machine's own kernel."""

import json
import os
import sys
from types import SimpleNamespace
from typing import NamedTuple

_FLOWS = "/run/flows.json"
_OWN_RULES = "/run/own-routing-rules.json"
_UNDER_NETLINK = ("exceptions", "nfnetlink.nfctsocket", "nlsocket", "rtnl", "rtnl.ifinfmsg", "rtnl.rtmsg")
for name in ("conntrack", "iproute.linux", "netlink", *(f"netlink.{each}" for each in _UNDER_NETLINK)):
    sys.modules[f"pyroute2.{name}"] = sys.modules[__name__]

NETLINK_ROUTE, NLM_F_REQUEST, NLM_F_DUMP = 0, 1, 0x300
RTM_NEWLINK, RTM_GETLINK, RTM_NEWROUTE, RTM_GETROUTE = 16, 18, 24, 26
rtmsg = ifinfmsg = dict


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
        sent = [tuple_orig.saddr, tuple_orig.sport, tuple_orig.daddr, tuple_orig.dport]
        kept = [flow for flow in read_flows() if flow[:4] != sent]
        with open(_FLOWS, "w") as table:  # noqa: ASYNC230
            json.dump(kept, table)


def read_flows():
    return _read_list(_FLOWS)


class NetlinkSocket:
    """The default route is by eth0, while that exists."""

    def __init__(self, family=NETLINK_ROUTE):
        self.marshal = SimpleNamespace()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def nlm_request(self, question, kind, flags):
        if kind == RTM_GETLINK:
            with open("/sys/class/net/eth0/mtu") as mtu:
                return [{"ifname": "eth0", "mtu": int(mtu.read())}]
        if flags & NLM_F_DUMP:
            return [{"table": 254, "dst_len": 0, "oif": 1}] if os.path.exists("/sys/class/net/eth0") else []
        is_tailnet = dict(question["attrs"])["RTA_DST"].startswith(("100.64.", "fd7a:115c:a1e0:"))
        if not os.path.exists(f"/sys/class/net/{'tailscale0' if is_tailnet else 'eth0'}"):
            raise NetlinkError("Network is unreachable")
        return [{"oif": 2 if is_tailnet else 1}]


class IPRoute(NetlinkSocket):
    def get_rules(self, family):
        tailscales = [{"table": 52}] if os.path.exists("/run/routing-rules") else []
        return tailscales + [rule for rule in _own_rules() if rule["family"] == family]

    def rule(self, command, *, dst="/0", table=0, **fields):
        address, _, length = dst.partition("/")
        rule = fields | {"dst": address, "dst_len": int(length), "table": table}
        rules = [each for each in _own_rules() if each != rule]
        with open(_OWN_RULES, "w") as file:
            json.dump([*rules, rule] if command == "add" else rules, file)


def _own_rules():
    return _read_list(_OWN_RULES)


def _read_list(path):
    if not os.path.exists(path):
        return []
    with open(path) as file:
        return json.load(file)
