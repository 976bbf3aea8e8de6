"""A mode without rules earns its firewall receipt without touching the kernel."""

from containerboot.model.ruleset import Ruleset
from containerboot.model.snapshot import FirewallPlan, Snapshot
from containerboot.reconcile import Applier
from containerboot.runtime import Runtime


class NoRulesApplier(Applier[FirewallPlan]):
    name = "firewall"

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def plan(self, snapshot: Snapshot) -> FirewallPlan | None:
        return FirewallPlan(Ruleset(self._runtime.settings.tunnel), snapshot.node) if snapshot.node else None

    async def apply(self, wanted: FirewallPlan, done: FirewallPlan | None) -> None:
        self._runtime.store.update(firewall=wanted)
