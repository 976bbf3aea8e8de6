"""Rules into the kernel. A mode without rules earns its receipt without touching it."""

from functools import partial

from containerboot.base import log
from containerboot.base.converge import Applier
from containerboot.forward.plan import firewall_inputs, plan_firewall
from containerboot.forward.ruleset import Ruleset
from containerboot.run.snapshot import FirewallPlan, Hold, Snapshot
from containerboot.run.stores import Runtime

AUDIT_SECONDS = 12
MOST_FORWARDS_LOGGED = 4


class FirewallApplier(Applier[FirewallPlan]):
    name = "firewall"
    failure = "Firewall rules cannot be written (`containerbootctl doctor` shows what is missing)"
    patience_seconds = 60  # A restart is what people notice.
    longest_retry_seconds = 5

    def __init__(self, runtime: Runtime) -> None:
        firewall = runtime.prepared.firewall if runtime.settings.has_rules else None
        self._runtime = runtime
        self._backend = firewall.backend if firewall else None
        self._nat_families = firewall.nat_families if firewall else frozenset()
        self._inputs: object = None
        self._planned: FirewallPlan | Hold | None = None
        self.audit_seconds = AUDIT_SECONDS if firewall else None

    def plan(self, snapshot: Snapshot) -> FirewallPlan | Hold | None:
        if (inputs := firewall_inputs(snapshot)) != self._inputs:
            self._planned = plan_firewall(self._runtime.settings, self._nat_families, snapshot)
        self._inputs = inputs
        return self._planned

    async def apply(self, wanted: FirewallPlan, done: FirewallPlan | None) -> None:
        runtime = self._runtime
        commits = runtime.store.snapshot.firewall_commits
        if self._backend and (done is None or wanted.rules != done.rules):
            await runtime.kernel.run(partial(self._backend.replace, wanted.rules, afresh=done is None))
            log.info(f"Forwarding {_summary(wanted.rules)}")
            commits += 1
        runtime.troubles.report("services", wanted.problems)
        # The receipt is the plan that went in: the config may have moved on meanwhile.
        runtime.store.update(firewall=wanted, firewall_commits=commits)

    async def is_intact(self, done: FirewallPlan) -> bool:
        if self._backend and not await self._runtime.kernel.run(self._backend.holds, done.rules):
            log.warning("Something else changed our firewall rules. Putting them back.")
            return False
        return True


def _summary(rules: Ruleset) -> str:
    if len(rules.forwards) > MOST_FORWARDS_LOGGED:
        return f"by {len(rules.forwards)} rules"
    return ", ".join(f"{rule.match} to {rule.backend}" for rule in rules.forwards) or "nothing"
