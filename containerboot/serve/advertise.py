"""Advertising the Services of the serve config that is in force."""

from typing import Any

from containerboot.base.converge import Applier
from containerboot.base.errors import Refused, Transient
from containerboot.base.facts import Fact
from containerboot.base.troubles import Topic
from containerboot.serve.plan import Served
from containerboot.tailscale.localapi import LocalApi

Plan = tuple[frozenset[str], frozenset[str]]  # Those that are served, and those that no longer are.


class AdvertiseApplier(Applier[Plan]):
    topic = Topic.ADVERTISE
    failure = "Services are not advertised yet"

    def __init__(self, api: LocalApi, served: Fact[Served | None], loaded_config: Fact[Any]) -> None:
        self.inputs, self.refusal_inputs = (served,), (loaded_config,)
        self._api, self._served = api, served

    async def plan(self) -> Plan | None:
        served = self._served.value
        if served is None:
            return None
        held_back = served.config.unadvertised
        return frozenset(served.config.services) - held_back, served.dropped | held_back

    async def apply(self, wanted: Plan, done: Plan | None) -> None:
        services, dropped = wanted
        if not (services or dropped):  # Then the pref is not ours to touch.
            return
        advertised = (await self._api.prefs()).advertised
        if advertised != (after := services or advertised - dropped):
            try:
                await self._api.set_prefs(AdvertiseServices=sorted(after))
            except Refused as error:
                raise Refused(
                    f"Services cannot be advertised: {error}. Correct their names, or set"
                    " TS_EXPERIMENTAL_SERVICE_AUTO_ADVERTISEMENT=false."
                ) from None
            if (await self._api.prefs()).advertised == advertised:
                raise Transient("tailscaled dropped the change, as it does when it cannot store its state")
