"""Moving running UDP flows to the current rules. Conntrack would keep them on their old backend for ever."""

from collections.abc import Iterable
from functools import cache
from itertools import chain

from containerboot.base import log, sockets
from containerboot.base.converge import Applier
from containerboot.base.errors import Transient, shortage
from containerboot.base.facts import Fact
from containerboot.base.tasks import Worker
from containerboot.base.troubles import Effect, Topic
from containerboot.forward.flow_table import Which, list_flows
from containerboot.forward.flows_plan import Flow, stale_flows
from containerboot.forward.ruleset import Commit, Ruleset


class FlowsApplier(Applier[Commit]):
    topic = Topic.CONNTRACK
    effect = Effect.LOGGED  # New flows work, so old ones are no reason to be unready.
    failure = "Running UDP flows keep their old backend"
    longest_retry_seconds = 600  # A kernel may lack the module for good.

    def __init__(self, commit: Fact[Commit | None], receipt: Fact[Commit | None]) -> None:
        """`receipt` outlives tailscaled, so a service that was removed during its restart is not forgotten."""
        self.inputs = (commit,)
        self._commit = commit
        self._receipt = receipt
        self._worker = Worker("conntrack")  # A long table must not hold up the next rule change.

    async def plan(self) -> Commit | None:
        return self._commit.value

    async def apply(self, wanted: Commit, done: Commit | None) -> None:
        before = self._receipt.value.rules if self._receipt.value else None
        if moved := await self._worker.run(_forget_stale_flows, before, wanted):
            log.info(f"Moved {moved} UDP flows to the current rules")
        if before and (ended := await self._worker.run(_forget_connections_to_old_targets, before, wanted.rules)):
            log.info(f"Ended {ended} connections to tailnet targets that are gone")
        self._receipt.set(wanted)


def _forget_stale_flows(before: Ruleset | None, now: Commit) -> int:
    # Any other flow is answered at the address that it was sent to, so no rule of ours is meant for it.
    flows = chain(list_flows("udp", Which.REDIRECTED), list_flows("udp", Which.UNANSWERED))
    return forget_flows(stale_flows(flows, before, now.rules, now.own, cache(sockets.is_local)), "udp")


def _forget_connections_to_old_targets(before: Ruleset, now: Ruleset) -> int:
    """Such an address may be another device's next, and no rule keeps its packets in the tunnel any more."""
    gone = {target.address for target in before.targets} - {target.address for target in now.targets}
    flows = list_flows("tcp", Which.REDIRECTED) if gone else ()
    return forget_flows((flow for flow in flows if flow.reply_source in gone), "tcp")


def forget_flows(flows: Iterable[Flow], protocol: str) -> int:
    """Delete these flows, and return their number. Most proxies never have one, and so never load pyroute2."""
    if stale := list(set(flows)):
        try:
            from containerboot.forward import conntrack
        except Exception as error:  # As in each call to it.
            raise Transient(f"pyroute2 cannot be loaded: {shortage(error) or error}") from None
        conntrack.forget_flows(stale, protocol)
    return len(stale)
