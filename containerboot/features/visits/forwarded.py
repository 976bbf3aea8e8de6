"""The evidence on what the kernel forwards: its table of flows knows which TCP connections got an answer."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import psutil

from containerboot.base import log
from containerboot.base.addresses import Endpoint
from containerboot.base.errors import Transient, raise_if_shortage
from containerboot.base.facts import Fact
from containerboot.features.visits.plan import Failure
from containerboot.forward import flow_table
from containerboot.forward.flow_table import Which
from containerboot.forward.flows_plan import Flow
from containerboot.forward.netlink import events
from containerboot.forward.plan import FirewallPlan
from containerboot.forward.ruleset import Forward, Ruleset

HANDSHAKE_SECONDS = 2  # A flow that is listed in the middle of its handshake has no answer either.
MOST_LISTINGS = 8
LISTED_BYTES = 128 * 1024
MOST_REJECTIONS = 100
REJECTION_SECONDS = 30

_Key = tuple[str, int, str, int]


class _Listed(NamedTuple):
    """The answered flows of some forwards. Each is one bit, by its hash, since a busy forward has very many."""

    names: frozenset[str]
    bits: bytearray


def _key(flow: Flow) -> _Key:
    return flow.source, flow.source_port, flow.destination, flow.port


class ForwardedVisits:
    def __init__(self, in_force: Fact[FirewallPlan | None], note: Callable[[Failure], None]) -> None:
        self._in_force = in_force
        self._note = note
        self._rules: Ruleset | None = None
        self._by_match: dict[tuple[str, str, int], Forward] = {}
        self._by_name: dict[str, list[Forward]] = {}
        self._rejections: dict[str, tuple[str, float]] = {}  # Each with until when it counts.
        self._packets_at_last_look: object = None
        # The flows that were counted as unanswered, at this look and the last. Each ends later, with an event.
        self._unanswered: tuple[set[_Key], set[_Key]] = set(), set()
        self._answered = _Listed(frozenset(), bytearray())

    def forwards_of(self, subject: str) -> frozenset[Forward]:
        self._follow()
        return frozenset(self._by_name.get(subject, ()))

    def name_at(self, address: str) -> str:
        """Return the forward that takes what peers send to this address, or nothing."""
        self._follow()
        return next((rule.name for (_, destination, _), rule in self._by_match.items() if destination == address), "")

    def note_rejection(self, target: Endpoint, error: str) -> None:
        """Keep a peer's own word on why it does not answer. tailscaled logs few of those."""
        if len(self._rejections) >= MOST_REJECTIONS:
            self._rejections.clear()
        self._rejections[str(target)] = error, time.monotonic() + REJECTION_SECONDS

    async def count_refusals(self) -> None:
        try:
            with flow_table.listen_for_unanswered() as listener:
                async for batch in events(listener):
                    ended = flow_table.ended_tcp_flows(batch)
                    self._note_each((each for each in ended if not self._is_counted(each)), "connection refused")
        except OSError as error:
            raise_if_shortage(error)
            log.debug(f"Connections that a backend refuses are not seen here: {error}")

    async def count_unanswered(self) -> None:
        self._follow()
        packets = psutil.net_io_counters(pernic=True).get(self._rules.tunnel) if self._rules else None
        if not self._by_match or packets == self._packets_at_last_look:
            return
        with suppress(Transient):
            flows = await asyncio.to_thread(_unanswered)
            if new := {key for key, flow in flows.items() if not self._is_counted(flow) and self._forward_of(flow)}:
                await asyncio.sleep(HANDSHAKE_SECONDS)
                new &= (await asyncio.to_thread(_unanswered)).keys()
            self._note_each((flows[key] for key in new), "no answer")
            now = self._unanswered[0]
            self._unanswered = new | (now & flows.keys()), now
            self._packets_at_last_look = packets

    async def count_passes(self, suspects: Mapping[str, Failure]) -> Mapping[str, int]:
        """Return the passes of these forwards since the last look, where they can be told."""
        before = self._answered
        self._answered = _Listed(frozenset(), bytearray())
        with suppress(Transient):
            if suspects:
                passes, self._answered = await asyncio.to_thread(self._count_answered, suspects, before)
                return passes
        return {}

    def _count_answered(self, suspects: Mapping[str, Failure], before: _Listed) -> tuple[dict[str, int], _Listed]:
        matches = {(rule.destination or "", rule.port) for name in suspects for rule in self._by_name.get(name, ())}
        passes = dict.fromkeys(suspects, 0)
        now = _Listed(frozenset(suspects), bytearray(LISTED_BYTES))
        for destination, port in matches if len(matches) <= MOST_LISTINGS else [("", 0)]:
            for flow in flow_table.list_flows("tcp", Which.REDIRECTED, destination=destination, port=port):
                if flow.answered and (rule := self._forward_of(flow)) and rule.name in suspects:
                    byte, bit = divmod(hash(_key(flow)) % (8 * LISTED_BYTES), 8)
                    now.bits[byte] |= 1 << bit
                    is_new = rule.name in before.names and not before.bits[byte] & 1 << bit
                    # Anyone can try a closed port, so a connection that stands on another speaks for the forward too.
                    passes[rule.name] += is_new or (flow.is_open and _place(flow) != suspects[rule.name].place)
        return passes, now

    def _is_counted(self, flow: Flow) -> bool:
        return any(_key(flow) in keys for keys in self._unanswered)

    def _note_each(self, flows: Iterable[Flow], error: str) -> None:
        self._follow()
        for flow in flows:
            if rule := self._forward_of(flow):
                place = _place(flow)
                rejection, until = self._rejections.get(place, ("", 0))
                self._note(
                    Failure(rule.name, place, rejection if time.monotonic() < until else error, f"tcp://{place}")
                )

    def _forward_of(self, flow: Flow) -> Forward | None:
        matches = ((flow.destination, 0), ("", flow.port), ("", 0))
        return next(filter(None, (self._by_match.get((flow.reply_source, *each)) for each in matches)), None)

    def _follow(self) -> None:
        rules = self._in_force.value.rules if self._in_force.value else None
        if rules is self._rules:
            return
        forwards = [rule for rule in rules.forwards if rule.protocol in ("", "tcp")] if rules else []
        by_name: dict[str, list[Forward]] = {}
        for rule in forwards:
            by_name.setdefault(rule.name, []).append(rule)
        self._by_match = {(rule.to, rule.destination or "", rule.port): rule for rule in forwards}
        self._by_name = by_name
        self._rules = rules


def _unanswered() -> dict[_Key, Flow]:
    return {_key(flow): flow for flow in flow_table.list_flows("tcp", Which.REDIRECTED_AND_UNANSWERED)}


def _place(flow: Flow) -> str:
    return str(Endpoint(flow.reply_source, flow.reply_port))
