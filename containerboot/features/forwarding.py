"""Forwarding rules, for every kind of proxy. A mode without rules has an empty plan, and touches no firewall."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from containerboot.base.tasks import Job
from containerboot.base.troubles import Topic
from containerboot.features import Feature, Lack
from containerboot.features.context import Context, DaemonRun, Shared
from containerboot.forward.apply import FirewallApplier

if TYPE_CHECKING:
    from containerboot.forward.tables import Tables


class Forwarding(Feature):
    def __init__(self, context: Context, shared: Shared, tables: Tables | None) -> None:
        self._context, self._shared, self._tables = context, shared, tables

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        settings, shared = self._context.settings, self._shared
        applier = FirewallApplier(
            settings,
            self._tables if settings.has_rules else None,
            run.troubles,
            tailnet=run.bus.tailnet,
            ingress=shared.ingress,
            egress=shared.egress,
            backends=shared.backends,
            targets=shared.targets,
            commit=shared.commit,
            receipt=run.firewall,
        )
        yield self._context.keep(applier, run.troubles)

    def lacks(self, run: DaemonRun) -> Iterator[Lack]:
        if run.firewall.value is None:
            yield Lack(Topic.FIREWALL, "forwarding is not set up yet", is_unhealthy=True)
