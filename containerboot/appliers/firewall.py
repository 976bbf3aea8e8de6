"""Rules into the kernel, and UDP flows onto the new rules."""

from functools import cache, partial

from msgspec import Struct

from containerboot import log
from containerboot.model.addresses import Address
from containerboot.model.errors import Transient
from containerboot.model.ruleset import Ruleset
from containerboot.model.snapshot import FirewallPlan, Hold, Snapshot
from containerboot.plan.flows import stale_flows
from containerboot.plan.rules import firewall_inputs, plan_firewall
from containerboot.reconcile import Applier
from containerboot.runtime import Runtime
from containerboot.system import conntrack, sockets

MOST_FORWARDS_LOGGED = 4


class FirewallApplier(Applier[FirewallPlan]):
    name = "firewall"
    failure = "Firewall rules cannot be written (`containerboot doctor` shows what is missing)"
    patience_seconds = 60  # A restart is what people notice.
    longest_retry_seconds = 5
    audit_seconds = 12

    def __init__(self, runtime: Runtime) -> None:
        assert runtime.prepared.firewall
        self._runtime = runtime
        self._firewall = runtime.prepared.firewall
        self._inputs: object = None
        self._planned: FirewallPlan | Hold | None = None

    def plan(self, snapshot: Snapshot) -> FirewallPlan | Hold | None:
        if (inputs := firewall_inputs(snapshot)) != self._inputs:
            self._planned = plan_firewall(self._runtime.settings, self._firewall.nat_families, snapshot)
        self._inputs = inputs
        return self._planned

    async def apply(self, wanted: FirewallPlan, done: FirewallPlan | None) -> None:
        runtime = self._runtime
        wrote = done is None or wanted.rules != done.rules
        if wrote:
            await runtime.kernel.run(partial(self._firewall.backend.replace, wanted.rules, afresh=done is None))
            log.info(f"Forwarding {_summary(wanted.rules)}")
        runtime.troubles.report("services", wanted.problems)
        # The receipt is the plan that went in: the config may have moved on meanwhile.
        runtime.store.update(firewall=wanted, firewall_commits=runtime.store.snapshot.firewall_commits + wrote)

    async def is_intact(self, done: FirewallPlan) -> bool:
        intact = await self._runtime.kernel.run(self._firewall.backend.holds, done.rules)
        if not intact:
            log.warning("Something else changed our firewall rules. Putting them back.")
        return intact


def _summary(rules: Ruleset) -> str:
    if len(rules.forwards) > MOST_FORWARDS_LOGGED:
        return f"by {len(rules.forwards)} rules"
    return ", ".join(f"{rule.match} to {rule.backend}" for rule in rules.forwards) or "nothing"


class _Commit(Struct, frozen=True):
    number: int  # A repair writes the same rules again, and flows that began in the gap met none.
    rules: Ruleset
    own: tuple[Address, ...]


class FlowsApplier(Applier[_Commit]):
    name = "conntrack"

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def plan(self, snapshot: Snapshot) -> _Commit | None:
        receipt = snapshot.firewall
        return _Commit(snapshot.firewall_commits, receipt.rules, receipt.node.addresses) if receipt else None

    async def apply(self, wanted: _Commit, done: _Commit | None) -> None:
        def move() -> int:
            flows, old = conntrack.udp_flows(), done.rules if done else None
            stale = list(stale_flows(flows, old, wanted.rules, wanted.own, cache(sockets.is_local)))
            if stale:
                conntrack.forget(stale)
            return len(stale)

        # Its own thread: a long table must not hold up the next rule change.
        try:
            if moved := await self._runtime.flows.run(move):
                log.info(f"Moved {moved} UDP flows to the current rules")
        except Transient as error:  # New flows work, so this is no reason to be unready.
            self._runtime.tallies[self.name].failures += 1
            log.warning(f"Running UDP flows keep their old backend: {error}. Load nf_conntrack_netlink on the host.")
