"""Running UDP flows onto the current rules."""

from functools import cache

from msgspec.structs import astuple

from containerboot.base import log, sockets
from containerboot.base.converge import Applier
from containerboot.base.facts import Fact
from containerboot.base.troubles import Topic
from containerboot.base.worker import HelperWorker, Worker
from containerboot.forward.ruleset import Commit, Flow, parse_flow
from containerboot.forward.stale_flows import stale_flows


class FlowsApplier(Applier[Commit]):
    topic = Topic.CONNTRACK
    failure = "Running UDP flows keep their old backend"
    longest_retry_seconds = 600  # Each try loads pyroute2, and a kernel may lack the module for good.

    def __init__(self, netlink: HelperWorker, commit: Fact[Commit | None], receipt: Fact[Commit | None]) -> None:
        """`receipt` outlives tailscaled, so a service that was removed during its restart is not forgotten."""
        self.inputs = (commit,)
        self._netlink, self._commit, self._receipt = netlink, commit, receipt
        self._worker = Worker("conntrack")  # A long table must not hold up the next rule change.

    async def plan(self) -> Commit | None:
        return self._commit.value

    async def apply(self, wanted: Commit, done: Commit | None) -> None:
        if (flows := await self._worker.run(_read_procfs)) is None:
            flows = [Flow(*fields) for fields in await self._netlink.call("udp_flows")]
        before = self._receipt.value.rules if self._receipt.value else None
        found = stale_flows(flows, before, wanted.rules, wanted.own, cache(sockets.is_local))
        if stale := await self._worker.run(lambda: [astuple(flow)[:4] for flow in found]):
            await self._netlink.call("forget_flows", stale)
            log.info(f"Moved {len(stale)} UDP flows to the current rules")
        self._receipt.set(wanted)


def _read_procfs() -> list[Flow] | None:
    try:
        with open("/proc/net/nf_conntrack") as table:
            return [flow for line in table if " udp " in line and (flow := parse_flow(line))]
    except OSError:  # Many kernels are built without this file.
        return None
