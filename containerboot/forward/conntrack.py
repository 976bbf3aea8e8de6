"""The kernel's flows, through the one part of pyroute2 that they need. Every call blocks."""

import asyncio
import errno
import socket
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

from containerboot.base.addresses import parse_address
from containerboot.base.errors import Transient, shortage
from containerboot.base.imports import skip_init
from containerboot.base.sockets import socket_family
from containerboot.forward.flows_plan import OPEN_STATES, Flow

skip_init("pyroute2")  # 2 MiB in place of 12.

from pyroute2.conntrack import AsyncConntrack  # noqa: E402
from pyroute2.netlink.exceptions import NetlinkError  # noqa: E402
from pyroute2.netlink.nfnetlink.nfctsocket import NFCTAttrTuple  # noqa: E402

T = TypeVar("T")

CALL_SECONDS = 120  # A full table takes long to list.
_SEEN_REPLY = 2
_PROTOCOLS = {"tcp": socket.IPPROTO_TCP, "udp": socket.IPPROTO_UDP}


def list_flows(protocol: str) -> list[Flow]:
    return _run("listed", _dump(_PROTOCOLS[protocol]))


def forget_flows(flows: Sequence[Flow], protocol: str = "udp") -> None:
    _run("changed", _delete(flows, _PROTOCOLS[protocol]))


def _run(what: str, call: Coroutine[Any, Any, T]) -> T:
    try:
        return asyncio.run(asyncio.wait_for(call, CALL_SECONDS))
    except Exception as error:  # Whatever goes wrong in a library must not stop the traffic.
        may_lack_module = isinstance(error, NetlinkError | OSError) and not isinstance(error, TimeoutError)
        why = f"{error}. Load nf_conntrack_netlink on the host" if may_lack_module else repr(error)
        raise Transient(f"the kernel's flows cannot be {what}: {shortage(error) or why}") from None


async def _dump(protocol: int) -> list[Flow]:
    flows = []
    for kind in (socket.AF_INET, socket.AF_INET6):
        async with AsyncConntrack(nfgen_family=kind) as conntrack:
            wanted = NFCTAttrTuple(family=kind, proto=protocol)
            flows += [_flow(entry) async for entry in await conntrack.dump_entries(tuple_orig=wanted)]
    return flows


def _flow(entry: Any) -> Flow:
    sent = entry.tuple_orig
    reply = entry.tuple_reply
    return Flow(
        *(parse_address(sent.saddr), sent.sport, parse_address(sent.daddr), sent.dport),
        *(parse_address(reply.saddr), reply.sport, parse_address(reply.daddr), bool(entry.status & _SEEN_REPLY)),
        getattr(entry.protoinfo, "state", None) in OPEN_STATES.values(),
    )


async def _delete(flows: Sequence[Flow], protocol: int) -> None:
    for kind in {socket_family(flow.source) for flow in flows}:
        async with AsyncConntrack(nfgen_family=kind) as conntrack:
            for flow in (flow for flow in flows if socket_family(flow.source) == kind):
                sent = NFCTAttrTuple(kind, flow.source, flow.destination, protocol, flow.source_port, flow.port)
                try:
                    await conntrack.entry("del", tuple_orig=sent)
                except NetlinkError as error:
                    if error.code != errno.ENOENT:
                        raise
