"""A notice on each peer whose traffic has gone through a relay for minutes. Relays are slow, and limit their rate."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, NoReturn

from containerboot.base.converge import until_tick
from containerboot.base.errors import Problem
from containerboot.base.tasks import Job
from containerboot.base.troubles import Kind, Troubles
from containerboot.features import Feature
from containerboot.features.context import DaemonRun
from containerboot.tailscale.localapi import LocalApi
from containerboot.tailscale.relayed import BUSY_BYTES, why_relayed

LOOK_SECONDS = 60
BUSY_LOOKS = 2  # After the look that first sees the peer.


class _Seen(NamedTuple):
    carried: int
    busy_looks: int
    stun_at_first: tuple[int, int]


class Relay(Feature):
    def __init__(self, api: LocalApi, troubles: Troubles) -> None:
        self._api = api
        self._troubles = troubles

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        yield self._keep_looking()

    async def _keep_looking(self) -> NoReturn:
        relayed = 0.0
        seen = dict[str, _Seen]()
        self._troubles.notice(Kind.RELAY, {})
        while True:
            await asyncio.sleep(until_tick(LOOK_SECONDS))
            with suppress(Problem):
                before = relayed
                relayed = await self._api.bytes_carried(only_relayed=True)
                # The list of peers may be long, so it is read only while the totals show a reason.
                if relayed - before >= BUSY_BYTES or any(each.busy_looks for each in seen.values()):
                    seen = await self._look_at_peers(seen)
                else:
                    seen = {}

    async def _look_at_peers(self, before: dict[str, _Seen]) -> dict[str, _Seen]:
        stun = await self._api.stun_counts()
        seen = {}
        reasons = {}
        for peer in (each for each in await self._api.peers() if each.is_relayed):
            carried = peer.rx_bytes + peer.tx_bytes
            last = before.get(peer.id, _Seen(carried, 0, stun))
            # A notice lasts through pauses in the traffic, until the path is direct or idle.
            is_busy = carried - last.carried >= BUSY_BYTES or last.busy_looks >= BUSY_LOOKS
            seen[peer.id] = _Seen(carried, last.busy_looks + 1 if is_busy else 0, last.stun_at_first)
            if seen[peer.id].busy_looks >= BUSY_LOOKS:
                reasons[peer.shown_name] = why_relayed(peer, last.stun_at_first, stun)
        self._troubles.notice(Kind.RELAY, reasons)
        return seen
