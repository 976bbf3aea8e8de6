"""Running the Advertiser, and what the login, the state, the serve config and the stop may ask of it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from containerboot.base.converge import retry
from containerboot.base.errors import Transient
from containerboot.base.facts import Fact
from containerboot.base.tasks import Job
from containerboot.base.troubles import Lack, Topic, Troubles
from containerboot.features import Feature
from containerboot.features.advertising.apply import Advertiser, OwnLogin, Receipts, Requests
from containerboot.features.advertising.plan import ServicesWish, wish_for
from containerboot.features.context import Context, DaemonRun

if TYPE_CHECKING:
    from containerboot.features.config_file.feature import ConfigFile

ANSWER_SECONDS = 10  # Whoever has asked tries again after that. The Advertiser reports why it is slow.


class Advertising(Feature):
    def __init__(
        self, context: Context, config_file: ConfigFile | None, left_to_siblings: Fact[frozenset[str]]
    ) -> None:
        self._context = context
        self._config_file = config_file
        self._left_to_siblings = left_to_siblings
        self._requests = Requests()
        self._receipts = Receipts()

    def login_loops(self, run: DaemonRun) -> Iterator[Job]:
        if not self._config_file:  # Then the login is ours, and needs the Advertiser.
            yield self._keep(run)

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        if self._config_file:
            yield self._keep(run)

    def lacks(self, run: DaemonRun) -> Iterator[Lack]:
        served = run.served.value
        if not (served and self._context.settings.auto_advertise):
            return
        if wish_for(served, self._left_to_siblings.value) != self._receipts.wish.value:
            yield Lack(Topic.ADVERTISE, "Services are not advertised as the serve config says yet")

    async def _keep(self, run: DaemonRun) -> None:
        self._receipts.wish.set(ServicesWish())  # Each tailscaled gets it anew.
        loader = self._config_file.loader_for(run) if self._config_file else None
        advertiser = Advertiser(self._context, run, loader, self._left_to_siblings, self._requests, self._receipts)
        await self._context.keep(advertiser, run.troubles, ends_at_stop=True)

    @asynccontextmanager
    async def kept_through_login(self, troubles: Troubles) -> AsyncIterator[None]:
        """Surround a `tailscale up`, and end once the Services that it has wiped are advertised again."""
        last = self._requests.login.value
        login = OwnLogin(last.number + 1 if last else 1, frozenset())
        self._requests.login.set(login)
        try:
            prefs = await retry(troubles, "read the advertised Services", self._context.api.prefs)
            login = login._replace(services_before=prefs.advertised)
            yield
        finally:
            login = login._replace(is_over=True)
            self._requests.login.set(login)
        await self._receipts.login.until(lambda restored: restored == login)

    async def reload_config(self) -> None:
        """Have the config file loaded again, though it has not changed."""
        number = self._requests.reloads.value + 1
        self._requests.reloads.set(number)
        await _in_time("the config file is not reloaded yet", self._receipts.reloads.until(lambda done: done >= number))

    async def await_withdrawn(self, services: frozenset[str]) -> None:
        """Return once these Services, which are no longer served, are withdrawn and that is stored."""
        await _in_time("its old Services are not withdrawn yet", self._receipts.ended.until(services.issubset))

    async def withdraw_all_but(self, kept: frozenset[str]) -> None:
        """Withdraw Services, at a stop. The stop signal has ended the Advertiser, so nothing undoes this."""
        assert self._context.stopping.value
        await self._context.api.set_prefs(AdvertiseServices=sorted(kept))


async def _in_time(why_not: str, answer: Job) -> None:
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            await answer
    except TimeoutError:
        raise Transient(why_not) from None
