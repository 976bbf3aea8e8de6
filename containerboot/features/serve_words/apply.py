"""CONTAINERBOOT_SERVE into tailscaled. A record beside the state says what it set, for a later start to undo."""

from collections.abc import Awaitable, Callable, Sequence

import msgspec

from containerboot.base import log
from containerboot.base.errors import Transient
from containerboot.features.serve_words.plan import Entry, entries, lay_over, plan_words
from containerboot.serve.apply import ServeApplier, ServeTarget
from containerboot.serve.model import ServeConfig
from containerboot.serve.plan import ServePlan
from containerboot.settings.serve_words import SETTING, Word


class ServeWordsApplier(ServeApplier):
    """Writes the words over what a person has stored. With no words, it only removes what the record lists."""

    setting = SETTING

    def __init__(
        self,
        target: ServeTarget,
        words: Sequence[Word],
        record: bytes | None,
        write_record: Callable[[bytes | None], Awaitable[None]],
        *,
        advertises: bool,
    ) -> None:
        super().__init__(target)
        self.inputs = (self._bus.tailnet,)
        self._words, self._write_record, self._advertises = words, write_record, advertises
        try:
            self._recorded = msgspec.json.decode(record or b"[]", type=list[Entry])
        except (msgspec.DecodeError, UnicodeDecodeError):
            log.warning(f"The record of what {SETTING} set is damaged. Look at `tailscale serve status` for leftovers.")
            self._recorded = []

    async def plan(self) -> ServePlan | None:
        node, tailnet = self._bus.node.value, self._bus.tailnet.value
        return plan_words(self._words, node, tailnet.dns) if node and tailnet and tailnet.dns else None

    async def _put_wanted_in_force(self, wanted: ServePlan) -> None:
        assert wanted.config
        ours, stored = list(entries(wanted.config)), await self._stored()
        merged, held_back = lay_over(stored, self._recorded, wanted.config)
        for host in sorted(stored.funnel - merged.funnel):
            log.info(f"Turning Funnel off for {host}, since {SETTING} does not ask for it")
        known = set(map(msgspec.json.encode, self._recorded))
        if new := [each for each in ours if msgspec.json.encode(each) not in known]:
            try:
                await self._record(self._recorded + new)  # First, so that a crash leaves nothing that the record lacks.
            except Transient:
                closed, _ = lay_over(stored, [each for each in self._recorded if each not in ours], ServeConfig({}))
                if closed != stored:  # What is no longer asked for need not wait.
                    await self._replace(closed, closed.encode())
                raise
        await self._put_in_force(ServePlan(merged, wanted.https_endpoint, wanted.declined or held_back))
        if (served := self._receipt.value) and served.dropped and self._advertises:
            async with self._api.services_lock:  # Only the record tells a later start that these must go.
                await self._api.advertise((await self._api.prefs()).advertised - served.dropped)
                await self._api.check_prefs_are_stored()
        await self._record(ours)

    async def _record(self, listed: list[Entry]) -> None:
        if listed != self._recorded or not listed:
            await self._write_record(msgspec.json.encode(listed) if listed else None)
            self._recorded = listed
