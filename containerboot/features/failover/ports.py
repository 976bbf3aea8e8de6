"""The ports to probe on a backend whose every port is forwarded. No config names them, so clients' connections do."""

import asyncio
import time
from collections.abc import Mapping, Set
from contextlib import suppress

import psutil

from containerboot.base.addresses import Address, join_host_port
from containerboot.base.errors import Transient
from containerboot.forward.flow_table import Which, list_flows
from containerboot.forward.ruleset import Ruleset

MOST_PORTS = 4  # For each address.
FORGET_SECONDS = 600  # A port that has not answered for this long may have been taken off the Service.
PAUSE_PER_SECOND = 200  # After each second spent on reading the flows, which may be many.


def backend_at(address: Address, port: int) -> str:
    return f"tcp://{join_host_port(address, port)}"


class Ports:
    def __init__(self) -> None:
        self._answered: dict[Address, dict[str, float]] = {}  # When each backend last did.
        self._unanswered: dict[Address, list[str]] = {}
        self._counters_at_last_look: object = None
        self._not_before = 0.0

    def backends(self, address: Address) -> list[str]:
        """A port that has never answered counts only if none has, since anyone can try any port."""
        return list(self._answered.get(address) or self._unanswered.get(address, []))

    def note_probes(self, reached: Set[str]) -> None:
        now = time.monotonic()
        self._answered = {
            address: {each: now if each in reached else at for each, at in times.items() if now - at < FORGET_SECONDS}
            for address, times in self._answered.items()
        }

    async def learn(self, rules: Ruleset) -> None:
        """Read the kernel's flows, if the tunnel has carried something since the last time."""
        wanted = {rule.destination: rule.to for rule in rules.forwards if rule.destination}
        self._answered = {address: self._answered.get(address, {}) for address in wanted.values()}
        began = time.monotonic()
        counters = psutil.net_io_counters(pernic=True).get(rules.tunnel) if wanted else None
        if began < self._not_before or (counters == self._counters_at_last_look and not self._unanswered):
            return
        with suppress(Transient):
            used, seconds = await asyncio.to_thread(_ports_in_use, wanted)
            self._counters_at_last_look = counters
            self._not_before = began + seconds * PAUSE_PER_SECOND
            self._unanswered = {}
            for (address, port), is_answered in used.items():
                answered = self._answered[address]
                backend = backend_at(address, port)
                if is_answered and len(answered) < MOST_PORTS:
                    answered.setdefault(backend, began)
                elif not answered and len(self._unanswered.setdefault(address, [])) < MOST_PORTS:
                    self._unanswered[address].append(backend)


def _ports_in_use(wanted: Mapping[Address, Address]) -> tuple[dict[tuple[Address, int], bool], float]:
    """Return whether each port that clients have tried has answered, and the CPU time that this took."""
    began = time.thread_time()
    used = dict[tuple[Address, int], bool]()
    for flow in list_flows("tcp", Which.REDIRECTED):
        if wanted.get(flow.destination) == flow.reply_source:
            key = flow.reply_source, flow.reply_port
            used[key] = used.get(key) or flow.answered
    return dict(sorted(used.items())), time.thread_time() - began
