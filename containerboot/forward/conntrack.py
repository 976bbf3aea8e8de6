"""Deleting the kernel's flows, through the one part of pyroute2 that this needs. It blocks."""

import asyncio
import errno
from collections.abc import Sequence

from containerboot.base.errors import Transient, shortage
from containerboot.base.imports import skip_init
from containerboot.base.sockets import socket_family
from containerboot.forward.flow_table import PROTOCOLS
from containerboot.forward.flows_plan import Flow

skip_init("pyroute2")  # 2 MiB in place of 12.

from pyroute2.conntrack import AsyncConntrack  # noqa: E402
from pyroute2.netlink.exceptions import NetlinkError  # noqa: E402
from pyroute2.netlink.nfnetlink.nfctsocket import NFCTAttrTuple  # noqa: E402

CALL_SECONDS = 120


def forget_flows(flows: Sequence[Flow], protocol: str) -> None:
    try:
        asyncio.run(asyncio.wait_for(_delete(flows, PROTOCOLS[protocol]), CALL_SECONDS))
    except Exception as error:  # Whatever goes wrong in a library must not stop the traffic.
        raise Transient(f"the kernel's flows cannot be changed: {shortage(error) or repr(error)}") from None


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
