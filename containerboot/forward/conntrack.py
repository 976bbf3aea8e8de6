"""The kernel's UDP flows. Every call blocks. pyroute2 is 12 MiB, so it loads only when it is needed."""

import asyncio
import errno
import socket
from typing import Any

from containerboot.base.addresses import parse_address
from containerboot.base.errors import Transient
from containerboot.base.sockets import socket_family
from containerboot.forward.ruleset import Flow, parse_flow

_SEEN_REPLY = 2


def udp_flows() -> list[Flow]:
    try:
        with open("/proc/net/nf_conntrack") as table:
            return [flow for line in table if " udp " in line and (flow := parse_flow(line))]
    except OSError:  # Many kernels are built without this file.
        return asyncio.run(_dump())


def forget(flows: list[Flow]) -> None:
    asyncio.run(_delete(flows))


async def _dump() -> list[Flow]:
    from pyroute2 import AsyncConntrack, NetlinkError
    from pyroute2.netlink.nfnetlink.nfctsocket import NFCTAttrTuple

    flows = []
    try:
        for kind in (socket.AF_INET, socket.AF_INET6):
            async with AsyncConntrack(nfgen_family=kind) as conntrack:
                only_udp = NFCTAttrTuple(family=kind, proto=socket.IPPROTO_UDP)
                flows += [_flow(entry) async for entry in await conntrack.dump_entries(tuple_orig=only_udp)]
    except (NetlinkError, OSError) as error:
        raise Transient(f"the kernel's flows cannot be listed: {error}") from None
    return flows


def _flow(entry: Any) -> Flow:
    sent, reply = entry.tuple_orig, entry.tuple_reply
    return Flow(
        source=parse_address(sent.saddr),
        source_port=sent.sport,
        destination=parse_address(sent.daddr),
        port=sent.dport,
        reply_source=parse_address(reply.saddr),
        reply_port=reply.sport,
        reply_destination=parse_address(reply.daddr),
        answered=bool(entry.status & _SEEN_REPLY),
    )


async def _delete(flows: list[Flow]) -> None:
    from pyroute2 import AsyncConntrack, NetlinkError
    from pyroute2.netlink.nfnetlink.nfctsocket import NFCTAttrTuple

    try:
        for kind in {socket_family(flow.source) for flow in flows}:
            async with AsyncConntrack(nfgen_family=kind) as conntrack:
                for flow in (flow for flow in flows if socket_family(flow.source) == kind):
                    sent = NFCTAttrTuple(
                        kind, flow.source, flow.destination, socket.IPPROTO_UDP, flow.source_port, flow.port
                    )
                    try:
                        await conntrack.entry("del", tuple_orig=sent)
                    except NetlinkError as error:
                        if error.code != errno.ENOENT:
                            raise
    except (NetlinkError, OSError) as error:
        raise Transient(f"the kernel's flows cannot be changed: {error}") from None
