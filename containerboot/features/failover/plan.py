"""When to withdraw a Service, and when to advertise it again.

A replica that cannot reach a backend *asks*, with a nonce. A sibling that advertises the Service, reaches that backend
and is not asking itself *vouches*, by repeating the nonce. Only then does the first withdraw. A replica that asks
vouches for nobody, so two can never leave a Service to each other.
"""

from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

# A backend must answer for this long before its Service returns.
FIRST_HOLD_SECONDS = 15
LONGEST_HOLD_SECONDS = 240
MEMORY_SECONDS = 900  # A withdrawal this soon after the last has four times its hold.
RENEW_SECONDS = 30  # A sibling that has died leaves its vouch behind, so a replica that could serve asks again.
# How long a Service stays withdrawn with no vouch, by whether its backend answers here.
UNVOUCHED_SECONDS = {True: 10, False: 60}


class Ask(Struct, frozen=True):
    nonce: str
    backends: tuple[str, ...]


class SiblingMessage(Struct, frozen=True):
    """What a replica tells its siblings, in its state Secret."""

    pod_uid: str = ""
    asks: dict[str, Ask] = {}  # By Service.
    vouches: tuple[str, ...] = ()


class Sibling(Struct, frozen=True):
    advertised: frozenset[str]  # Nothing while it is not in service.
    message: SiblingMessage


class ServiceState(Struct, frozen=True):
    """One Service on this replica. Times are by a monotonic clock."""

    has_failed: bool = False  # Once, which may be a lost packet.
    ask: Ask | None = None
    asked_at: float = 0
    is_withdrawn: bool = False
    vouched_at: float = 0
    up_since: float | None = None
    hold_seconds: float = 0
    returned_at: float = 0


def after_probes(
    before: ServiceState, service: str, down: tuple[str, ...], siblings: Iterable[Sibling], now: float, nonce: str
) -> ServiceState:
    """Return the state after a round of probes.

    `siblings` are as they were before the round. So a vouch counts only between two failures of ours, and a backend
    that has come back for everyone causes no withdrawal.
    """
    covering = [sibling for sibling in siblings if service in sibling.advertised]
    is_vouched = any(before.ask and before.ask.nonce in sibling.message.vouches for sibling in covering)
    if before.is_withdrawn:
        return _while_withdrawn(before, now, nonce, is_up=not down, is_covered=bool(covering), is_vouched=is_vouched)
    if not down:
        return ServiceState(hold_seconds=before.hold_seconds, returned_at=before.returned_at)
    if not before.has_failed:
        return replace(before, has_failed=True)
    if before.ask is None or before.ask.backends != down:
        return replace(before, ask=Ask(nonce, down), asked_at=now)
    if not is_vouched:
        return before
    is_repeat = before.hold_seconds and now - before.returned_at < MEMORY_SECONDS
    hold_seconds = min(4 * before.hold_seconds, LONGEST_HOLD_SECONDS) if is_repeat else FIRST_HOLD_SECONDS
    return replace(before, is_withdrawn=True, vouched_at=now, hold_seconds=hold_seconds)


def _while_withdrawn(
    before: ServiceState, now: float, nonce: str, *, is_up: bool, is_covered: bool, is_vouched: bool
) -> ServiceState:
    assert before.ask
    vouched_at = now if is_vouched else before.vouched_at
    up_since = (now if before.up_since is None else before.up_since) if is_up else None
    has_held = up_since is not None and now - up_since >= before.hold_seconds
    if has_held or not is_covered or now - vouched_at > UNVOUCHED_SECONDS[is_up]:
        return ServiceState(hold_seconds=before.hold_seconds, returned_at=now)
    after = replace(before, vouched_at=vouched_at, up_since=up_since)
    if is_up and is_vouched and now - before.asked_at >= RENEW_SECONDS:
        return replace(after, ask=Ask(nonce, before.ask.backends), asked_at=now)
    return after


def message_for_siblings(
    pod_uid: str,
    states: Mapping[str, ServiceState],
    advertised: frozenset[str],
    reached: frozenset[str],
    siblings: Iterable[Sibling],
) -> SiblingMessage:
    asks = {service: state.ask for service, state in sorted(states.items()) if state.ask}
    vouches = (
        ask.nonce
        for sibling in siblings
        for service, ask in sibling.message.asks.items()
        if service in advertised and service not in asks and reached.issuperset(ask.backends)
    )
    return SiblingMessage(pod_uid, asks, tuple(sorted(vouches)))
