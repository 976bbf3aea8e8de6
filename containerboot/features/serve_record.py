"""The record of what the settings have put in the serve config, so that a later start can take that out again."""

import msgspec

from containerboot.base import log
from containerboot.base.errors import Refused, Transient
from containerboot.features.state import Record, StateStore
from containerboot.serve.entries import EVERYTHING, Entry

RECORD = Record("containerboot_serve", "containerboot-serve.json")


class ServeRecord:
    def __init__(self, state: StateStore) -> None:
        self._state = state
        self._listed: list[Entry] | None = None  # Once it has been read.

    async def read(self) -> list[Entry]:
        """Return the entries. With no record, all that is served counts as the settings'."""
        if self._listed is None:
            self._listed = _parse(await self._state.recall(RECORD))
        return self._listed

    async def add(self, entries: list[Entry]) -> None:
        """Record entries before they are set, so that a crash leaves nothing that the record lacks."""
        listed = await self.read()
        known = set(map(msgspec.json.encode, listed))
        await self.replace(listed + [each for each in entries if msgspec.json.encode(each) not in known])

    async def replace(self, entries: list[Entry]) -> None:
        if entries != await self.read():
            try:
                await self._state.remember(RECORD, msgspec.json.encode(entries) if entries else b"")
            except Refused as error:
                raise Transient(f"what it sets must be recorded first, but {error}") from None
            self._listed = entries


def _parse(raw: bytes | None) -> list[Entry]:
    try:
        return EVERYTHING if raw is None else msgspec.json.decode(raw or b"[]", type=list[Entry])
    except (msgspec.DecodeError, UnicodeDecodeError):
        log.warning("The record of what was served is damaged, so the settings alone decide what is served.")
        return EVERYTHING
