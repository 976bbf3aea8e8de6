"""With metrics on: counting the bytes that each forward carries. Traffic does not depend on it."""

from collections.abc import Iterator
from contextlib import suppress

from containerboot.base.converge import Applier
from containerboot.base.errors import Refused, Transient, raise_if_shortage
from containerboot.base.facts import Fact
from containerboot.base.tasks import Job
from containerboot.base.troubles import Effect, Topic
from containerboot.features import Feature
from containerboot.features.context import Context, DaemonRun
from containerboot.forward.byte_counters import ByteCounters, Counts, Names, elements_of
from containerboot.forward.plan import FirewallPlan
from containerboot.forward.tables import Tables


class ByteCounts(Feature):
    def __init__(self, context: Context, tables: Tables) -> None:
        self._context = context
        self._tables = tables
        self._counters = ByteCounters(context.settings.tunnel)
        self._counted: Fact[Names] = Fact({})
        self._losses = Fact(0)

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        applier = _CountersApplier(self._tables, self._counters, run.firewall, self._counted, self._losses)
        yield self._context.keep(applier, run.troubles)

    async def read(self) -> Counts:
        """Only a scrape needs the table, so only a scrape finds it gone."""
        if not (names := self._counted.value):
            return Counts()
        with suppress(OSError):
            if counts := await self._tables.in_turn(self._counters.read, names):
                return counts
        self._losses.set(self._losses.value + 1)
        return Counts()

    async def after_stop(self) -> None:
        if self._counted.value:
            with suppress(OSError):
                await self._tables.in_turn(self._counters.remove)


class _CountersApplier(Applier[Names]):
    topic = Topic.METRICS
    effect = Effect.LOGGED
    failure = "The bytes of forwards are not counted yet"
    refusal_retry_seconds = 600

    def __init__(
        self,
        tables: Tables,
        counters: ByteCounters,
        firewall: Fact[FirewallPlan | None],
        counted: Fact[Names],
        losses: Fact[int],
    ) -> None:
        self._tables = tables
        self._counters = counters
        self._firewall = firewall
        self._counted = counted
        self.inputs = (firewall,)
        self.voided_by = (losses,)

    async def plan(self) -> Names | None:
        plan = self._firewall.value
        return elements_of(plan.rules) if plan and (plan.rules.forwards or self._counted.value) else None

    async def apply(self, wanted: Names, done: Names | None) -> None:
        try:
            await self._tables.in_turn(self._counters.write, wanted, done)
        except OSError as error:
            raise_if_shortage(error)
            if done is None:
                raise Refused(
                    f"The bytes of forwards are not counted, which needs nftables and Linux 5.7: {error}."
                ) from None
            raise Transient(str(error)) from None
        self._counted.set(wanted)
