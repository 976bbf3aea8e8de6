"""A replica that only reads certificates: starting tailscaled again when it holds on to one that was renewed.

Before v1.106 it keeps the first certificate that it has read, and refreshes that once a day by listing Secrets, which
the Role of operator v1.106 forbids. Only a new start reads the Secret again.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from containerboot.base.converge import until_tick
from containerboot.base.errors import Problem
from containerboot.base.facts import Changes
from containerboot.base.tasks import Job
from containerboot.base.troubles import Source, Topic
from containerboot.features import Feature
from containerboot.features.certificates.expiry import validity
from containerboot.features.certificates.facts import CertificateFacts
from containerboot.features.certificates.schedule import DAY_SECONDS, POLL_SECONDS
from containerboot.features.context import Context, DaemonRun
from containerboot.features.restarts import why_restart_must_wait
from containerboot.features.state_secret import SecretStore
from containerboot.kube.secret import read_if_allowed
from containerboot.tailscale.process import DaemonEnded

# Replica 0 renews with 22 days left or more. A restart cuts connections, so one serves for all renewed until then.
RESTART_WITHIN_SECONDS = 18 * DAY_SECONDS
OWN_REFRESH_SECONDS = 2 * DAY_SECONDS  # Where it may list Secrets, tailscaled is left to do so until then.
SHORTEST_WAIT_SECONDS = 10
TURN_SECONDS = 10
TURNS = 6
STALE = Source(Topic.CERTIFICATES, "renewed")


def seconds_until_turn(ordinal: int, now: float) -> float:
    """Return the wait for this replica's moment. All count by the clock, so no two of six neighbours stop together."""
    return (ordinal % TURNS * TURN_SECONDS - now) % (TURNS * TURN_SECONDS)


class CertRefresh(Feature):
    def __init__(self, context: Context, facts: CertificateFacts, state: SecretStore) -> None:
        self._context = context
        self._held = facts.held
        self._secret_changes = facts.all_secret_changes
        self._state = state
        self._server = state.secret.server
        number = context.settings.pod_name.rpartition("-")[2]
        self._ordinal = int(number) if number.isascii() and number.isdigit() else 0
        self._restarted_for: dict[str, float] = {}  # A certificate that tailscaled rejects costs only one restart.

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        yield self._context.until_stopping(partial(self._keep_looking, run))

    async def _keep_looking(self, run: DaemonRun) -> None:
        if (await run.bus.generation.known()).follows_shared_certificates:
            return
        while True:
            changes = Changes(self._held, self._secret_changes)
            held = self._held.value
            with suppress(Problem):
                if renewed := await self._renewed(held):
                    await self._restart_in_turn(run, renewed)
                else:
                    run.troubles.set(STALE, "")
            left = min((end - time.time() for end in held.values() if end > time.time()), default=float("inf"))
            await asyncio.sleep(SHORTEST_WAIT_SECONDS)
            await changes.wait(min(left / 20, until_tick(POLL_SECONDS / 5 if 0 in held.values() else POLL_SECONDS)))

    async def _renewed(self, held: dict[str, float]) -> dict[str, float]:
        """Return when the Secret's certificate ends, for the first domain whose old one tailscaled must give up."""
        now = time.time()
        due = {domain: end for domain, end in held.items() if end - now < RESTART_WITHIN_SECONDS}
        if due and await self._server.allowed("list", "secrets"):
            due = {domain: end for domain, end in due.items() if end - now < OWN_REFRESH_SECONDS}
        for domain in sorted(due, key=due.__getitem__):
            stored = await read_if_allowed(self._server, domain) or {}
            begins, ends = validity(stored.get("tls.crt", b"")) or (0, 0)
            is_new = begins <= now < ends and ends != self._restarted_for.get(domain)
            if is_new and ends > await self._held_until(domain):  # It reads a certificate that it lacks by itself.
                return {domain: ends}
        return {}

    async def _held_until(self, domain: str) -> float:
        with suppress(Problem):
            return (validity(await self._context.api.certificate(domain, 1)) or (0, 0))[1]
        return 0

    async def _restart_in_turn(self, run: DaemonRun, renewed: dict[str, float]) -> None:
        await asyncio.sleep(seconds_until_turn(self._ordinal, time.time()))
        began = time.monotonic()
        what = f"holds an old certificate for {min(renewed)}, which it does not read again"
        if why_not := await why_restart_must_wait(self._state, run):
            run.troubles.set(STALE, f"tailscaled {what}. {why_not}")
        elif time.monotonic() - began < TURN_SECONDS / 2:  # Otherwise the next replica's turn is near.
            self._restarted_for |= renewed
            raise DaemonEnded(what, is_repair=True)
