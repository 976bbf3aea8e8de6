"""Taking this node's Services out of use: hand them over if a sibling can take them, withdraw, and serve the rest."""

import asyncio
import time
from contextlib import suppress

from containerboot.base import log
from containerboot.base.errors import Problem
from containerboot.run.stores import Lasting, Parts
from containerboot.tailscale.watchdog import SupervisedDaemon

LOOK_SECONDS = 0.2
QUIET_SECONDS = 1
SETTLE_SECONDS = 1  # A sibling stores its prefs a moment before the control server and its clients know of them.
ASK_SECONDS = 4
SHORTEST_FAILOVER_SECONDS = 3


async def drain(
    parts: Parts, lasting: Lasting, daemon: SupervisedDaemon, services: frozenset[str], end: float, *, has_clients: bool
) -> None:
    """`end` is the monotonic time by which it must be over."""
    api, settings = parts.api, parts.settings
    quiet, is_alone = _Quiet(parts), False
    if has_clients and settings.is_replica:
        await quiet.look()
        failover_seconds = settings.drain_seconds if settings.drain_is_set else SHORTEST_FAILOVER_SECONDS
        is_alone = await _hand_over(parts, daemon, services, end - failover_seconds)
    await api.set_prefs(AdvertiseServices=[])
    if not has_clients:
        return
    lasting.has_withdrawn.set(settings.is_replica and not is_alone)
    seconds = min(settings.drain_seconds, end - time.monotonic())
    if not is_alone or settings.drain_is_set:
        log.info(
            f"Withdrew {log.some_of(services)}. Serving for {round(seconds, 1):g} s more, while clients fail over."
        )
        await daemon.exit(seconds)
        return
    log.info(f"Withdrew {log.some_of(services)}. There is no other replica, so this stops once traffic has ceased.")
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while daemon.is_running and await quiet.look() < QUIET_SECONDS:
                await daemon.exit(LOOK_SECONDS)


async def _hand_over(parts: Parts, daemon: SupervisedDaemon, services: frozenset[str], latest: float) -> bool:
    """Wait until siblings run and advertise the same. True if there is none; in an API outage that is unknown."""
    from containerboot.kube.secret import advertised_by_siblings

    assert parts.secret
    ready_since, has_said = None, False
    while daemon.is_running:
        try:
            async with asyncio.timeout(min(ASK_SECONDS, max(latest - time.monotonic(), SETTLE_SECONDS))):
                theirs = await advertised_by_siblings(parts.secret.server, parts.secret.name)
        except (Problem, TimeoutError) as error:
            if not has_said:
                log.info(f"The other replicas cannot be seen: {str(error) or 'the API server gave no answer'}")
                break
            theirs = frozenset()  # A moment ago they were not ready.
        if theirs is None:
            return True
        now, lacking = time.monotonic(), services - theirs
        ready_since = None if lacking else ready_since or now
        if ready_since and now - ready_since >= SETTLE_SECONDS:
            break
        if now + 2 * LOOK_SECONDS >= latest:
            if lacking:
                log.warning(f"No other replica advertises {log.some_of(lacking)} yet, and this one must stop.")
            break
        if lacking and not has_said:
            log.info(f"Advertising on until another replica runs and advertises {log.some_of(lacking)}")
            has_said = True
        await daemon.exit(2 * LOOK_SECONDS)
    return False


class _Quiet:
    def __init__(self, parts: Parts) -> None:
        self._api, self._carried, self._since = parts.api, -1.0, 0.0

    async def look(self) -> float:
        """For how many seconds tailscaled has carried nothing."""
        try:
            carried = await self._api.bytes_carried()
        except Problem:
            carried = -1
        if carried != self._carried or carried < 0:
            self._carried, self._since = carried, time.monotonic()
        return time.monotonic() - self._since
