"""Running UDP flows onto the current rules."""

from functools import cache

from msgspec import Struct

from containerboot.base import log, sockets
from containerboot.base.addresses import Address
from containerboot.base.converge import Applier
from containerboot.base.errors import Transient
from containerboot.forward import conntrack
from containerboot.forward.ruleset import Ruleset
from containerboot.forward.stale_flows import stale_flows
from containerboot.run.snapshot import Snapshot
from containerboot.run.stores import Runtime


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
