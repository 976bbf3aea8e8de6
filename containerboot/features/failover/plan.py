"""When to withdraw a Service, and when to advertise it again. Times are by this replica's monotonic clock.

A replica whose backend fails steadily *asks*, with a nonce. A sibling that can host the Service and steadily reaches
all its backends *vouches*, by repeating the nonce. That is a lease, which runs from when the asker made the nonce, so
neither clocks nor late messages can make it longer. A replica that asks for a Service vouches for nobody's, so two can
never leave it to each other.
"""

from collections.abc import Callable, Mapping, Set
from typing import NamedTuple

from msgspec import Struct

from containerboot.features.failover.reach import Reach, choose_probes

LEASE_SECONDS = 50
RETURN_SECONDS = 6  # The last part of a lease is for a round, and for advertising the Service again.
RENEW_SECONDS = 18  # That leaves both sides time to wait for their budgets.
# A backend must answer for this long before its Service returns.
FIRST_HOLD_SECONDS = 15
LONGEST_HOLD_SECONDS = 240
MEMORY_SECONDS = 900  # A withdrawal this soon after the last has four times its hold.
BURST = 3
WRITE_SECONDS = 9  # With the burst, under ten in any minute.


class Message(Struct, frozen=True, omit_defaults=True):
    """What a replica tells its siblings. It shares no field with version 1, so each reads the other as empty."""

    nonce: str = ""
    wanted: dict[
        str, tuple[str, ...]
    ] = {}  # The Services that it asks for, each with the backends that no config names.
    leases: dict[str, str] = {}  # By a sibling's nonce: in hex, one bit for each Service that it has wanted, in order.


class Sibling(Struct, frozen=True):
    advertised: frozenset[str]  # Nothing while it is not in service.
    message: Message


class View(NamedTuple):
    """What a replica knows as a round begins."""

    backends: Mapping[str, Set[str]]  # Of each Service that it and a sibling both have.
    unnamed: Set[str]  # Those backends that were learnt from connections.
    offered: Set[str]  # It advertises these, is approved for them, and is online.
    siblings: Mapping[str, Sibling]  # By name.


class Budget:
    """Each write to a state Secret makes the operator go through every Ingress of the group."""

    def __init__(self) -> None:
        self._spent_until = float("-inf")

    def take(self, now: float) -> bool:
        if self._spent_until - now > (BURST - 1) * WRITE_SECONDS:
            return False
        self._spent_until = max(self._spent_until, now) + WRITE_SECONDS
        return True


class _Ask(Struct):
    since: float
    backends: tuple[str, ...]
    leased_at: float | None = None  # When a lease was first seen.
    is_withdrawn: bool = False
    up_since: float | None = None


class _Hold(NamedTuple):
    seconds: float
    returned_at: float


class Replica:
    """One replica's side of the protocol. A round is `choose`, the probes, and `advance`, all with one View."""

    def __init__(self, make_nonce: Callable[[], str]) -> None:
        self.message = Message()
        self.reach: dict[str, Reach] = {}
        self.is_hurried = False  # The next round would change something.
        self._make_nonce = make_nonce
        self._asks: dict[str, _Ask] = {}
        self._holds: dict[str, _Hold] = {}
        self._nonces: dict[str, tuple[float, tuple[str, ...]]] = {}  # When each was made, and for which Services.
        self._heard: dict[tuple[str, str], float] = {}  # Since when each sibling has asked for each Service.
        self._vouched: set[tuple[str, str]] = set()
        self._probed_at = float("-inf")
        self._messages = Budget()
        self._withdrawals = Budget()

    @property
    def withdrawn(self) -> frozenset[str]:
        return frozenset(service for service, ask in self._asks.items() if ask.is_withdrawn)

    @property
    def is_idle(self) -> bool:
        return not (self._asks or self._heard or self.message != Message())

    def hold_seconds(self, service: str) -> float:
        return self._holds[service].seconds

    def choose(self, view: View, now: float) -> list[str]:
        """Return the backends to probe in this round."""
        self.reach = {each: self.reach.get(each) or Reach() for backends in view.backends.values() for each in backends}
        asked = ((name, service) for name, each in view.siblings.items() for service in each.message.wanted)
        self._heard = {pair: self._heard.get(pair, now) for pair in asked if pair[1] in view.backends}
        self._note_leases(view, now)
        chosen = choose_probes(self.reach, self._urgent(view), now, now - self._probed_at)
        if chosen:
            self._probed_at = now
        return chosen

    def advance(self, view: View, results: Mapping[str, int], now: float) -> None:
        for backend, result in results.items():
            self.reach[backend] = self.reach[backend].after(result, self._probed_at)
        self._note_leases(view, now)
        self._update_asks(view, now)
        self._withdraw(view, now)
        self._vouched = {pair for pair in self._heard if self._can_vouch(pair, view)}
        self._update_message(view, now)
        self.is_hurried = bool(results and self._urgent(view))

    def _urgent(self, view: View) -> set[str]:
        urgent = {backend for backend, reach in self.reach.items() if reach.is_suspect}
        for service, ask in self._asks.items():
            if ask.leased_at is not None and not ask.is_withdrawn:
                down = self._down(view, service)
                urgent.update(each for each in down if self.reach[each].probed_at < ask.leased_at)
        for pair, since in self._heard.items():
            if pair not in self._vouched and pair[1] in view.offered and pair[1] not in self._asks:
                for backend in view.backends[pair[1]]:
                    reach = self.reach[backend]
                    if reach.probed_at < since or (reach.streak > 0 and not reach.is_steadily_up(since)):
                        urgent.add(backend)
        return urgent

    def _down(self, view: View, service: str) -> list[str]:
        return [each for each in view.backends.get(service, ()) if self.reach[each].is_steadily_down]

    def _note_leases(self, view: View, now: float) -> None:
        leased = set()
        for sibling in view.siblings.values():
            for nonce in sibling.message.leases.keys() & self._nonces.keys():
                made_at, services = self._nonces[nonce]
                if now - made_at < LEASE_SECONDS - RETURN_SECONDS:
                    named = _named_by(sibling.message.leases[nonce], services) & sibling.advertised & self._asks.keys()
                    leased |= {service for service in named if self._asks[service].since <= made_at}
        for service, ask in self._asks.items():
            if service not in leased:
                ask.leased_at = None
            elif ask.leased_at is None:
                ask.leased_at = now

    def _update_asks(self, view: View, now: float) -> None:
        for service, ask in list(self._asks.items()):
            if not ask.is_withdrawn:
                is_over = not self._down(view, service)
            else:
                is_up = all(self.reach[each].streak > 0 for each in view.backends.get(service, ()))
                ask.up_since = (now if ask.up_since is None else ask.up_since) if is_up else None
                has_held = ask.up_since is not None and now - ask.up_since >= self.hold_seconds(service)
                is_over = has_held or ask.leased_at is None or service not in view.backends
                self._holds[service] = self._holds[service]._replace(returned_at=now)
            if is_over:
                del self._asks[service]
        self._holds = {name: hold for name, hold in self._holds.items() if now - hold.returned_at < MEMORY_SECONDS}
        for service in view.backends.keys() - self._asks.keys():
            if down := self._down(view, service):
                self._asks[service] = _Ask(now, tuple(sorted(view.unnamed & set(down))))

    def _withdraw(self, view: View, now: float) -> None:
        """A lease counts only between two failures of ours, so a backend that is back for everyone moves nothing."""
        due = [
            service
            for service, ask in self._asks.items()
            if ask.leased_at is not None
            and not ask.is_withdrawn
            and any(self.reach[each].probed_at >= ask.leased_at for each in self._down(view, service))
        ]
        if due and self._withdrawals.take(now):
            for service in due:
                self._asks[service].is_withdrawn = True
                last = self._holds.get(service)
                seconds = min(4 * last.seconds, LONGEST_HOLD_SECONDS) if last else FIRST_HOLD_SECONDS
                self._holds[service] = _Hold(seconds, now)

    def _can_vouch(self, pair: tuple[str, str], view: View) -> bool:
        """One lost probe takes no word back. A backend that fails steadily does, since we then ask ourselves."""
        _, service = pair
        if service not in view.offered or service in self._asks or not view.backends[service]:
            return False
        since = self._heard[pair]
        return pair in self._vouched or all(self.reach[each].is_steadily_up(since) for each in view.backends[service])

    def _update_message(self, view: View, now: float) -> None:
        wanted = {service: ask.backends for service, ask in sorted(self._asks.items())}
        leases = {}
        for name, sibling in view.siblings.items():
            asked = enumerate(sibling.message.wanted)
            if bits := sum(1 << place for place, service in asked if (name, service) in self._vouched):
                leases[sibling.message.nonce] = f"{bits:x}"
        needs_nonce = wanted != self.message.wanted or self._must_renew(view, now)
        if not ((needs_nonce or leases != self.message.leases) and self._messages.take(now)):
            return
        nonce = self.message.nonce
        if needs_nonce:
            nonce = self._make_nonce() if wanted else ""
            self._nonces = {each: made for each, made in self._nonces.items() if now - made[0] < LEASE_SECONDS}
            self._nonces[nonce] = now, tuple(wanted)
        self.message = Message(nonce, wanted, leases)

    def _must_renew(self, view: View, now: float) -> bool:
        """A nonce that nobody has repeated stays, so a backend that is down for everyone costs no further writes."""
        nonce = self.message.nonce
        if not nonce:
            return False
        made_at, _ = self._nonces[nonce]
        is_stale = now - made_at >= RENEW_SECONDS or any(ask.since > made_at for ask in self._asks.values())
        return is_stale and any(nonce in sibling.message.leases for sibling in view.siblings.values())


def _named_by(hex_bits: str, services: tuple[str, ...]) -> set[str]:
    try:
        bits = f"{int(hex_bits, 16):b}"
    except ValueError:
        return set()
    return {service for service, bit in zip(services, reversed(bits), strict=False) if bit == "1"}
