"""With metrics on: counting the bytes that each forward carries. Traffic does not depend on it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from containerboot.base import programs
from containerboot.base.converge import Applier
from containerboot.base.errors import Refused, Transient
from containerboot.base.facts import Fact
from containerboot.base.tasks import Job
from containerboot.base.troubles import Effect, Topic
from containerboot.features import Feature
from containerboot.features.context import Context, DaemonRun
from containerboot.forward.byte_counters import Element, elements_of, parse_counts, script, table_of
from containerboot.forward.plan import FirewallPlan
from containerboot.forward.tables import Tables

Names = Mapping[Element, str]


class ByteCounts(Feature, Applier[Names]):
    topic = Topic.METRICS
    effect = Effect.LOGGED
    failure = "The bytes of forwards are not counted yet"
    refusal_retry_seconds = 600

    def __init__(self, context: Context, tables: Tables) -> None:
        self._context = context
        self._tunnel = context.settings.tunnel
        self._tables = tables
        self._firewall: Fact[FirewallPlan | None] = Fact(None)
        self._counted: Names = {}
        self._losses = Fact(0)
        self.voided_by = (self._losses,)

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        self._firewall = run.firewall
        self.inputs = (run.firewall,)
        yield self._context.keep(self, run.troubles)

    async def plan(self) -> Names | None:
        plan = self._firewall.value
        return elements_of(plan.rules) if plan and (plan.rules.forwards or self._counted) else None

    async def apply(self, wanted: Names, done: Names | None) -> None:
        try:
            await self._tables.run_nft(["-f", "-"], script(self._tunnel, wanted, done))
        except programs.Failed as error:
            if done is None:
                raise Refused(
                    f"The bytes of forwards are not counted, which needs nftables and Linux 5.7: {error}."
                ) from None
            raise
        self._counted = wanted

    async def read(self) -> Mapping[tuple[str, str], int]:
        """Return the bytes by forward and way. Only a scrape needs the table, so only a scrape finds it gone."""
        if not (names := self._counted):
            return {}
        with suppress(Transient):
            listed = await self._tables.run_nft(["--numeric", "list", "table", *table_of(self._tunnel).split()])
            if counts := parse_counts(listed, names):
                return counts
        self._losses.set(self._losses.value + 1)
        return {}

    async def after_stop(self) -> None:
        if self._counted:
            with suppress(Transient):
                await self._tables.run_nft(["delete", "table", *table_of(self._tunnel).split()])
