"""Kernel mode under a small MTU: TCP gets packets that fit, and UDP is not batched. tailscale/mtu.py says why."""

import ctypes
import fcntl
import os
import socket
import struct
from collections.abc import Iterator

from containerboot.base import log
from containerboot.base.converge import Applier
from containerboot.base.errors import Transient
from containerboot.base.tasks import Job
from containerboot.base.troubles import Lack, Topic
from containerboot.features import Feature
from containerboot.features.context import Context, DaemonRun
from containerboot.forward.extra_rules import segment_limit
from containerboot.forward.rule_group import RuleGroup
from containerboot.forward.tables import AUDIT_SECONDS, Tables

_SIOCETHTOOL, _GET_STRINGS, _GET_SET_SIZES, _SET_FEATURES = 0x8946, 0x1B, 0x37, 0x3B
_FEATURE_NAMES, _NAME_BYTES = 4, 32


class SmallMtuCure(Feature):
    def __init__(self, context: Context, tables: Tables, packet_bytes: int) -> None:
        self._context = context
        self._applier = SegmentApplier(tables, segment_limit(context.settings.tunnel, packet_bytes))

    def container_loops(self) -> Iterator[Job]:
        yield self._context.keep(self._applier, self._context.troubles)

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        yield _unbatch_udp(self._context.settings.tunnel)

    def lacks(self, run: DaemonRun) -> Iterator[Lack]:
        if not self._applier.has_written:
            yield Lack(Topic.MTU, "TCP is not limited to the network's MTU yet")


class SegmentApplier(Applier[RuleGroup]):
    topic = Topic.MTU
    failure = "Transfers crawl, since the rules that fit TCP to the network's small MTU cannot be written"
    inputs = ()
    audit_seconds = AUDIT_SECONDS

    def __init__(self, tables: Tables, rules: RuleGroup) -> None:
        self._tables, self._rules, self.has_written = tables, rules, False

    async def plan(self) -> RuleGroup:
        return self._rules

    async def apply(self, wanted: RuleGroup, done: RuleGroup | None) -> None:
        if not await self._tables.write(wanted):
            raise Transient("something else removes them at once. Find what flushes the firewall")
        self.has_written = True

    async def is_intact(self, done: RuleGroup) -> bool:
        return await self._tables.is_intact(done)


async def _unbatch_udp(tunnel: str) -> None:
    """Have the kernel pass UDP to tailscaled one packet at a time, so that each can be sent in fragments."""
    try:
        _turn_off(tunnel, b"tx-udp-segmentation")
    except OSError as error:
        log.warning(f"Bursts of large UDP packets may be lost, since {tunnel} cannot be changed: {error.strerror}.")


def _turn_off(link: str, feature: bytes) -> None:
    """Do as `ethtool --features LINK FEATURE off`, if the kernel has that feature."""
    (count,) = struct.unpack_from("16xI", _ethtool(link, struct.pack("IIQ4x", _GET_SET_SIZES, 0, 1 << _FEATURE_NAMES)))
    listed = _ethtool(link, struct.pack("III", _GET_STRINGS, _FEATURE_NAMES, count) + bytes(count * _NAME_BYTES))
    names = [name.rstrip(b"\0") for (name,) in struct.iter_unpack(f"{_NAME_BYTES}s", listed[12:])]
    if feature in names:
        block, bit = divmod(names.index(feature), 32)
        blocks = [struct.pack("II", (number == block) << bit, 0) for number in range((count + 31) // 32)]
        _ethtool(link, struct.pack("II", _SET_FEATURES, len(blocks)) + b"".join(blocks))


def _ethtool(link: str, question: bytes) -> bytes:
    buffer = ctypes.create_string_buffer(question, len(question))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        fcntl.ioctl(probe, _SIOCETHTOOL, struct.pack("16sP16x", os.fsencode(link), ctypes.addressof(buffer)))
    return buffer.raw
