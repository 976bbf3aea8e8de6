"""CONTAINERBOOT_SERVE into tailscaled. A record beside the state says what it set, for a later start to undo."""

import asyncio

from containerboot.base import log, sockets
from containerboot.base.errors import Transient
from containerboot.features.advertising.feature import Advertising
from containerboot.features.serve_record import ServeRecord
from containerboot.features.serve_rules.plan import lay_over, may_redirect, plan_rules, with_redirect
from containerboot.serve.apply import ServeApplier, ServeTarget
from containerboot.serve.entries import Entry, entries
from containerboot.serve.model import ServeConfig
from containerboot.serve.plan import ServePlan
from containerboot.settings.model import Settings
from containerboot.settings.serve_rules import SETTING


class ServeRulesApplier(ServeApplier):
    """Writes the rules over what a person has stored. With no rules, it only removes what the record lists."""

    setting = SETTING

    def __init__(self, target: ServeTarget, settings: Settings, record: ServeRecord, advertising: Advertising) -> None:
        super().__init__(target)
        self.inputs = (self._bus.tailnet,)
        self.has_applied = asyncio.Event()
        self._settings = settings
        self._rules = settings.serve_rules
        self._record = record
        self._advertising = advertising

    async def to_undo(self) -> list[Entry]:
        """Return what earlier starts have set. A serve file's part stays while there is a file to replace it."""
        return [each for each in await self._record.read() if not (self._settings.serve_config and each[1] is None)]

    async def plan(self) -> ServePlan | None:
        node = self._bus.node.value
        tailnet = self._bus.tailnet.value
        return plan_rules(self._rules, node, tailnet.dns) if node and tailnet and tailnet.dns else None

    async def _put_wanted_in_force(self, wanted: ServePlan) -> None:
        assert wanted.config
        config = wanted.config
        stored = await self._stored()
        recorded = await self.to_undo()
        if wanted.https_endpoint and may_redirect(self._settings) and not sockets.is_listened_on(80):
            by_hand, _ = lay_over(stored, recorded, ServeConfig({}))
            config = with_redirect(config, by_hand, wanted.https_endpoint)
        ours = list(entries(config))
        kept = [each for each in await self._record.read() if each not in recorded]
        merged, held_back = lay_over(stored, recorded, config)
        for host in sorted(stored.funnel - merged.funnel):
            log.info(f"Turning Funnel off for {host}, since no setting asks for it")
        try:
            await self._record.add(ours)
        except Transient:
            closed, _ = lay_over(stored, [each for each in recorded if each not in ours], ServeConfig({}))
            if closed != stored:  # What is no longer asked for need not wait.
                await self._replace(closed)
            raise
        if self._rules or merged != stored or self._has_failed_write:
            await self._put_in_force(ServePlan(merged, wanted.https_endpoint, wanted.declined or held_back))
        if (served := self._receipt.value) and served.dropped and self._settings.auto_advertise:
            await self._advertising.await_withdrawn(served.dropped)  # Only the record tells a later start of these.
        await self._record.replace(kept + ours)
        self.has_applied.set()
