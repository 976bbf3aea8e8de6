"""The helper process that has pyroute2: the kernel's UDP flows and routing rules."""

import asyncio
import errno
import socket
from typing import Any

from pyroute2 import AsyncConntrack, IPRoute, NetlinkError
from pyroute2.netlink.nfnetlink.nfctsocket import NFCTAttrTuple

from containerboot.base.addresses import parse_address
from containerboot.base.errors import Transient
from containerboot.base.helper import answer_calls
from containerboot.base.sockets import socket_family

_SEEN_REPLY = 2
_TAILSCALE_TABLE, _MAIN_TABLE = 52, 254
_BYPASS_PRIORITY = 5151  # tailscaled's own rules begin at 5210.
_LOAD_MODULE = "Load nf_conntrack_netlink on the host"

Sent = tuple[str, int, str, int]  # Source and port, destination and port.


def udp_flows() -> list[tuple[object, ...]]:
    """Each has the fields of a Flow."""
    try:
        return asyncio.run(_dump())
    except (NetlinkError, OSError) as error:
        raise Transient(f"the kernel's flows cannot be listed: {error}. {_LOAD_MODULE}") from None


def forget_flows(flows: list[Sent]) -> None:
    try:
        asyncio.run(_delete(flows))
    except (NetlinkError, OSError) as error:
        raise Transient(f"the kernel's flows cannot be changed: {error}. {_LOAD_MODULE}") from None


def has_tailscale_rules() -> bool:
    try:
        with IPRoute() as netlink:
            rules = [rule for kind in (socket.AF_INET, socket.AF_INET6) for rule in netlink.get_rules(family=kind)]
    except (NetlinkError, OSError) as error:
        raise Transient(f"the kernel's routing rules cannot be listed: {error}") from None
    return any(rule.get("table") == _TAILSCALE_TABLE for rule in rules)


def route_by_main_table(ranges: tuple[str, ...]) -> None:
    """Ahead of tailscaled's table. These become the only such ranges."""
    try:
        with IPRoute() as netlink:
            rules = [rule for kind in (socket.AF_INET, socket.AF_INET6) for rule in netlink.get_rules(family=kind)]
            ours = (
                rule for rule in rules if (rule.get("priority"), rule.get("table")) == (_BYPASS_PRIORITY, _MAIN_TABLE)
            )
            present = {f"{rule.get('dst')}/{rule['dst_len']}" for rule in ours if rule["dst_len"]}
            for each in sorted(present ^ set(ranges)):
                address, _, bits = each.partition("/")
                where = {"family": socket_family(address), "dst": address, "dst_len": int(bits)}
                try:
                    netlink.rule(
                        "del" if each in present else "add", priority=_BYPASS_PRIORITY, table=_MAIN_TABLE, **where
                    )
                except NetlinkError as error:
                    if error.code not in (errno.EAFNOSUPPORT, errno.EOPNOTSUPP):  # Then tailscaled has no table either.
                        raise
    except (NetlinkError, OSError) as error:
        raise Transient(f"the kernel's routing rules cannot be changed: {error}") from None


async def _dump() -> list[tuple[object, ...]]:
    flows = []
    for kind in (socket.AF_INET, socket.AF_INET6):
        async with AsyncConntrack(nfgen_family=kind) as conntrack:
            only_udp = NFCTAttrTuple(family=kind, proto=socket.IPPROTO_UDP)
            flows += [_fields(entry) async for entry in await conntrack.dump_entries(tuple_orig=only_udp)]
    return flows


def _fields(entry: Any) -> tuple[object, ...]:
    sent, reply = entry.tuple_orig, entry.tuple_reply
    return (
        *(parse_address(sent.saddr), sent.sport, parse_address(sent.daddr), sent.dport),
        *(parse_address(reply.saddr), reply.sport, parse_address(reply.daddr), bool(entry.status & _SEEN_REPLY)),
    )


async def _delete(flows: list[Sent]) -> None:
    for kind in {socket_family(flow[0]) for flow in flows}:
        async with AsyncConntrack(nfgen_family=kind) as conntrack:
            for source, source_port, destination, port in (flow for flow in flows if socket_family(flow[0]) == kind):
                sent = NFCTAttrTuple(kind, source, destination, socket.IPPROTO_UDP, source_port, port)
                try:
                    await conntrack.entry("del", tuple_orig=sent)
                except NetlinkError as error:
                    if error.code != errno.ENOENT:
                        raise


if __name__ == "__main__":
    answer_calls(udp_flows, forget_flows, has_tailscale_rules, route_by_main_table)
