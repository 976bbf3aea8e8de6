"""The one loop that changes the advertised Services, whether by the pref or by a reload of the config file."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from containerboot.base.converge import Applier
from containerboot.base.errors import Refused, Transient
from containerboot.base.facts import Changes, Fact
from containerboot.base.troubles import Topic
from containerboot.features.advertising.plan import ServicesWish, plan_services, wish_for
from containerboot.features.context import Context, DaemonRun

if TYPE_CHECKING:  # Most sidecars have no config file.
    from containerboot.features.config_file.load import ConfigLoader
    from containerboot.tailscale.config_model import DaemonConfig

_NOT_LOADED = "The config file is not fully in force yet"
_NOT_ADVERTISED = "Services are not advertised as the serve config says yet"


class OwnLogin(NamedTuple):
    """A `tailscale up` of ours, which wipes the advertised Services."""

    number: int
    services_before: frozenset[str]
    is_over: bool = False


class Requests:
    """What other loops ask for. Only `Advertising` writes these."""

    def __init__(self) -> None:
        self.login: Fact[OwnLogin | None] = Fact(None)
        self.reloads = Fact(0)


class Receipts:
    """How far each request has been carried out. Only the Advertiser writes these."""

    def __init__(self) -> None:
        self.login: Fact[OwnLogin | None] = Fact(None)
        self.reloads = Fact(0)
        self.ended: Fact[frozenset[str]] = Fact(frozenset())  # These are withdrawn, and that is stored.
        self.wish = Fact(ServicesWish())


class AdvertisePlan(NamedTuple):
    config: DaemonConfig | None
    reloads: int
    login: OwnLogin | None
    wish: ServicesWish


class Advertiser(Applier[AdvertisePlan]):
    """It writes when its plan changes or tailscaled has forgotten it, and never to undo what a person did."""

    longest_retry_seconds = 10

    def __init__(
        self,
        context: Context,
        run: DaemonRun,
        loader: ConfigLoader | None,
        left_to_siblings: Fact[frozenset[str]],
        requests: Requests,
        receipts: Receipts,
    ) -> None:
        self.topic = Topic.CONFIG if loader else Topic.ADVERTISE
        self.failure = _NOT_ADVERTISED
        self.inputs = (run.served, left_to_siblings, requests.login, requests.reloads)
        if loader:
            self.inputs += loader.inputs
        self.voided_by = (run.bus.profiles, run.bus.logins)
        self._api = context.api
        self._follows_serve = context.settings.auto_advertise
        self._run = run
        self._loader = loader
        self._left_to_siblings = left_to_siblings
        self._requests = requests
        self._receipts = receipts
        self._written: ServicesWish | None = None  # A retry must not write it again, over what a person did since.
        self._overwrites = Changes()  # Since that write: reloads, and changes of profile.
        self._logins = Changes()  # Since that write, and not ours.
        self._must_be_stored = False  # Only a withdrawal must, since every start advertises the rest again.

    async def plan(self) -> AdvertisePlan:
        served = self._run.served.value
        wish = ServicesWish()
        if served and self._follows_serve:
            wish = wish_for(served, self._left_to_siblings.value)
        config = self._loader.wanted() if self._loader else None
        return AdvertisePlan(config, self._requests.reloads.value, self._requests.login.value, wish)

    async def apply(self, wanted: AdvertisePlan, done: AdvertisePlan | None) -> None:
        if wanted.login and not wanted.login.is_over:
            return  # The login would wipe a write. Its end is a new plan.
        if wanted.login and wanted.login != self._receipts.login.value:
            await self._restore_after(wanted.login)
        try:
            await self._load_config(wanted)
        except (Transient, Refused):
            with suppress(Refused):
                await self._write_wish(wanted)  # It may close access, which must not wait for the config file.
            self.failure = _NOT_LOADED
            raise
        await self._write_wish(wanted)

    async def _restore_after(self, login: OwnLogin) -> None:
        """Put back the very list that was there, so that a person's drain outlasts our login."""
        self.failure = "Services are not advertised again after the login yet"
        if login.services_before:
            with suppress(Refused):
                await self._api.advertise(login.services_before)
        self._logins = Changes(self._run.bus.logins)
        self._receipts.login.set(login)

    async def _load_config(self, wanted: AdvertisePlan) -> None:
        if wanted.reloads != self._receipts.reloads.value:
            await self._api.reload_config()  # Our copy always holds a config that tailscaled takes.
            self._receipts.reloads.set(wanted.reloads)
        if self._loader and wanted.config:
            await self._loader.load(wanted.config)

    async def _write_wish(self, wanted: AdvertisePlan) -> None:
        wish = wanted.wish
        if not (wish.offered or wish.ended):
            self._receipts.wish.set(wish)
            return
        self.failure = _NOT_ADVERTISED
        try:
            if wish != self._written or self._overwrites or self._logins:
                await self._write_pref(wish, wanted.login)
            if self._must_be_stored:
                await self._api.check_prefs_are_stored()
                self._must_be_stored = False
        except Refused as error:
            self._must_be_stored = False
            raise Refused(
                f"Services cannot be advertised: {error}. Correct their names, or set"
                " TS_EXPERIMENTAL_SERVICE_AUTO_ADVERTISEMENT=false."
            ) from None
        self._receipts.ended.set(wish.ended)
        self._receipts.wish.set(wish)

    async def _write_pref(self, wish: ServicesWish, login_before: OwnLogin | None) -> None:
        self._written = None
        self._overwrites = Changes(self._run.bus.profiles, self._api.reloads)
        self._logins = Changes(self._run.bus.logins)
        before = (await self._api.prefs()).advertised
        after = plan_services(before, wish)
        self._must_be_stored |= bool(before - after)
        await self._api.advertise(after)
        if self._requests.login.value == login_before:  # Otherwise a login has begun, and may have read the old list.
            self._written = wish
