"""Kernel mode under a small MTU: TCP gets packets that fit, and UDP is not batched."""

from collections.abc import Iterator

from containerboot.base import log
from containerboot.base.converge import Applier
from containerboot.base.errors import Transient
from containerboot.base.tasks import Job
from containerboot.base.troubles import Lack, Topic
from containerboot.features import Feature
from containerboot.features.context import Context, DaemonRun
from containerboot.features.small_mtu.offload import turn_off
from containerboot.features.small_mtu.plan import segment_limit
from containerboot.forward.rule_group import RuleGroup
from containerboot.forward.tables import AUDIT_SECONDS, Tables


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
        self._tables = tables
        self._rules = rules
        self.has_written = False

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
        turn_off(tunnel, b"tx-udp-segmentation")
    except OSError as error:
        log.warning(f"Bursts of large UDP packets may be lost, since {tunnel} cannot be changed: {error.strerror}.")
