"""Whether the control server still knows this node. tailscaled says Running either way, for as long as it has a map."""

import asyncio
import time
from contextlib import suppress
from typing import NoReturn

from containerboot.base import log
from containerboot.base.converge import TICK_SECONDS, Backoff, retry, until_tick
from containerboot.base.errors import Problem
from containerboot.base.tasks import first_to_end
from containerboot.base.troubles import Effect, Source, Topic, Troubles
from containerboot.tailscale.bus import Bus
from containerboot.tailscale.localapi import LocalApi, Status
from containerboot.tailscale.saved_login import is_tailscales_server
from containerboot.tailscale.tailnet import State
from containerboot.tailscale.watchdog import ANSWER_SECONDS, StatusCall

LOOK_SECONDS = TICK_SECONDS
SECONDS_BETWEEN_QUESTIONS = 50  # At least, since a question waits for the next look.
PING_SECONDS = 5
LISTEN_SECONDS = 50  # tailscaled repeats a refused request within 45 s, and a question of ours does not hurry it.
MOST_WITNESSES = 12
SILENCE_SECONDS = 2  # Most logins are answered sooner, and so cost no look at tailscaled's stacks.
SAVED_LOGIN = Source(Topic.AUTH, "saved login", Effect.LOGGED)
_PHONES = ("iOS", "android")  # A ping would wake their radio.


async def watch_membership(api: LocalApi, status_call: StatusCall, bus: Bus, troubles: Troubles) -> NoReturn:
    """Keep `bus.login_is_accepted` current, and tell the bus when the control server has forgotten the node."""
    while True:
        await _await_acceptance(api, status_call, bus)
        await first_to_end(
            bus.login_is_accepted.until(lambda is_accepted: not is_accepted),
            _register_once_unknown(api, status_call, bus, troubles),
        )


async def _await_acceptance(api: LocalApi, status_call: StatusCall, bus: Bus) -> None:
    backoff = Backoff(0.05, 2)
    looks = Backoff(SILENCE_SECONDS)
    look_at = time.monotonic() + looks.delay("")
    while True:
        tailnet = await bus.tailnet.until(lambda now: now if now and now.state is State.Running else None)
        status = await status_call.result(ANSWER_SECONDS)
        if isinstance(status, Status) and status.is_online:
            bus.set_forgotten(False)
            bus.login_is_accepted.set(True)
            return
        if isinstance(status, Status) and status.auth_url and not tailnet.is_forgotten:
            bus.set_forgotten(True)
        if isinstance(status, Status) and not status.auth_url and time.monotonic() >= look_at:
            await _replace_lost_login_url(api)
            look_at = time.monotonic() + looks.delay("")
        await asyncio.sleep(backoff.delay(""))


async def _replace_lost_login_url(api: LocalApi) -> None:
    """On a cached map, tailscaled drops a login URL that arrives before Running, and still waits for it to be used."""
    with suppress(Problem):
        if await api.waits_at_login_url() and not (await api.status()).auth_url:
            await api.ask_for_login_url()


async def _register_once_unknown(api: LocalApi, status_call: StatusCall, bus: Bus, troubles: Troubles) -> None:
    """Wait for the control server to say that it knows no such node, and then have its answer to the saved login."""
    witnesses = _Witnesses(api)
    ask_at = time.monotonic() + SECONDS_BETWEEN_QUESTIONS
    while True:
        await asyncio.sleep(until_tick(LOOK_SECONDS))
        status = await status_call.result(ANSWER_SECONDS)
        prefs = bus.prefs.value
        if not (isinstance(status, Status) and prefs and bus.node.value) or status.auth_url:
            continue
        with suppress(Problem):
            if status.is_online:
                # Headscale keeps a deleted node's stream open, so only a new request shows it. That has a cost: the
                # server passes it on to every peer. So it is made only if no peer knows this node.
                if time.monotonic() < ask_at or is_tailscales_server(prefs.control_url):
                    continue
                ask_at = time.monotonic() + SECONDS_BETWEEN_QUESTIONS
                if await witnesses.know_this_node():
                    continue
                log.debug("No peer shows that it knows this node. Asking the control server.")
            if await api.logs_that_it_is_unknown(LISTEN_SECONDS, sends_update=status.is_online):
                log.info("The control server says that it knows no such node. Offering it the saved login.")
                await api.disconnect_control()  # It ends the old stream, which would pass for an acceptance.
                await retry(troubles, "offer the saved login", api.register_again, source=SAVED_LOGIN)
                bus.login_is_accepted.set(False)
                return


class _Witnesses:
    """The peers, each of which is told when this node is deleted."""

    def __init__(self, api: LocalApi) -> None:
        self._api = api
        self._received = 0.0
        self._addresses: list[str] = []

    async def know_this_node(self) -> bool:
        before = self._received
        self._received = await self._api.bytes_received()
        if self._received != before:
            return True
        if not self._addresses:  # The list of peers may be long, so one reading serves for many questions.
            online = [peer for peer in await self._api.peers() if peer.online and peer.system not in _PHONES]
            self._addresses = [peer.addresses[0] for peer in online[:MOST_WITNESSES] if peer.addresses]
        if self._addresses and await self._api.peer_answers(self._addresses[-1], PING_SECONDS):
            return True
        del self._addresses[-1:]
        return False
