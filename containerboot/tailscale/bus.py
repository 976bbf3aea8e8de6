"""Following tailscaled's event bus, and keeping what it says as facts."""

import asyncio
from contextlib import aclosing

from msgspec.structs import replace

from containerboot import __version__
from containerboot.base import log
from containerboot.base.converge import Backoff
from containerboot.base.errors import Fatal, Refused, Shortage, Transient
from containerboot.base.facts import Fact
from containerboot.base.tasks import first_to_end
from containerboot.base.troubles import Source, Topic, Troubles
from containerboot.tailscale.generations import KNOWN_RELEASES, Generation
from containerboot.tailscale.localapi import LocalApi
from containerboot.tailscale.tailnet import Grants, Node, Prefs, State, Tailnet, after_news

PATIENCE_SECONDS = 60
EVENTS = Source(Topic.EVENTS)


class Bus:
    """What one tailscaled has said. Some facts repeat a part of `tailnet`, for loops that peers must not wake."""

    def __init__(self) -> None:
        self.generation: Fact[Generation | None] = Fact(None)
        self.tailnet: Fact[Tailnet | None] = Fact(None)
        self.node: Fact[Node | None] = Fact(None)  # Only while it runs.
        self.prefs: Fact[Prefs | None] = Fact(None)
        self.grants: Fact[Grants] = Fact(Grants())
        # Each rises when the node runs again after a login that made tailscaled forget some of what was set.
        self.profiles = Fact(0)  # After `tailscale logout`, or as another node: the serve config is gone too.
        self.logins = Fact(0)  # After a `tailscale up` with a key, which wipes advertised Services.
        # Running proves nothing of the login, since tailscaled may run on an old map. membership.py sets this.
        self.login_is_accepted = Fact(False)
        self._is_forgotten = False
        self._ran_as = ""
        self._has_logged_out = self._has_begun_login = False

    def set_forgotten(self, is_forgotten: bool) -> None:
        self._is_forgotten = is_forgotten
        if self.tailnet.value:
            self.publish(self.tailnet.value)

    def publish(self, tailnet: Tailnet) -> None:
        before = self.tailnet.value or Tailnet()
        if tailnet.is_forgotten != self._is_forgotten:
            tailnet = replace(tailnet, is_forgotten=self._is_forgotten)
        if tailnet.state is not before.state:
            log.info(f"Node state: {tailnet.state.name}")
        if tailnet.prefs is not before.prefs:
            log.change("Now advertising", "No longer advertising", before.prefs.advertised, tailnet.prefs.advertised)
        self.tailnet.set(tailnet)
        self.node.set(tailnet.running_node)
        self.prefs.set(tailnet.prefs)
        self.grants.set(tailnet.grants)
        self._count_logins(before.state, tailnet)

    def _count_logins(self, state_before: State, tailnet: Tailnet) -> None:
        self._has_logged_out |= tailnet.prefs.logged_out
        starts_over = (state_before, tailnet.state) == (State.Running, State.Starting)
        self._has_begun_login |= starts_over or tailnet.state in (State.NoState, State.NeedsLogin)
        if node := tailnet.running_node:
            if self._ran_as and (self._has_logged_out or node.id != self._ran_as):
                self.profiles.set(self.profiles.value + 1)
            elif self._ran_as and self._has_begun_login:
                self.logins.set(self.logins.value + 1)
            self._ran_as = node.id
            self._has_logged_out = False
            self._has_begun_login = False


async def follow_bus(api: LocalApi, bus: Bus, troubles: Troubles, *, keep_peers: bool) -> None:
    dns_is_stale = asyncio.Event()
    await first_to_end(_read_bus(api, bus, troubles, dns_is_stale, keep_peers), _refetch_dns(api, bus, dns_is_stale))


async def _read_bus(api: LocalApi, bus: Bus, troubles: Troubles, dns_is_stale: asyncio.Event, keep_peers: bool) -> None:
    """Watch the bus, and again whenever the watch ends. Nothing else is awaited: a slow reader loses messages."""
    backoff = Backoff(0.05, 2, PATIENCE_SECONDS)
    while True:
        is_first = True
        reason = "it sent nothing"
        try:
            generation = bus.generation.value or await api.generation()
            bus.generation.set(generation)
            async with aclosing(api.watch(generation, peers=keep_peers)) as messages:
                async for news in messages:
                    known = None if is_first else bus.tailnet.value
                    bus.publish(after_news(known or Tailnet(), news, keep_peers=keep_peers))
                    if news.outdates_dns:
                        dns_is_stale.set()
                    if is_first:
                        backoff.reset()
                        troubles.set(EVENTS, "")
                    is_first = False
                    del news  # It may hold ten thousand peers, and the next may be hours away.
        except Transient as error:
            reason = str(error)
            if isinstance(error, Shortage):
                backoff.be_patient()
        except Refused as error:
            raise Fatal(
                f"{bus.generation.value} refuses to send its events to containerboot {__version__}: {error}."
                f" This containerboot knows Tailscale {KNOWN_RELEASES}: build the image with one of those, or use a"
                " newer containerboot."
            ) from None
        reason = f"tailscaled's events cannot be followed: {reason}."
        if is_first:
            troubles.set(EVENTS, reason, gist="unfollowed")
        log.debug("Watching tailscaled's events again")
        await asyncio.sleep(backoff.delay(reason))


async def _refetch_dns(api: LocalApi, bus: Bus, is_stale: asyncio.Event) -> None:
    backoff = Backoff()
    while True:
        await is_stale.wait()
        is_stale.clear()
        try:
            dns = await api.dns()
        except (Transient, Refused) as error:
            log.debug(f"The tailnet's DNS settings cannot be read yet: {error}")
            is_stale.set()
            await asyncio.sleep(backoff.delay(str(error)))
            continue
        backoff.reset()
        if tailnet := bus.tailnet.value:
            bus.publish(replace(tailnet, dns=dns))
