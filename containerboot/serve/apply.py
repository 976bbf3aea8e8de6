"""tailscaled's serve config. Others write it too, so we write when our plan changes and never to undo theirs."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from containerboot.base import log
from containerboot.base.converge import Applier
from containerboot.base.errors import Refused, Transient
from containerboot.base.facts import Fact
from containerboot.base.mounted import Condition, Loaded
from containerboot.base.troubles import Source, Topic, Troubles
from containerboot.serve.model import ServeConfig, parse_serve
from containerboot.serve.plan import Served, ServePlan, plan_serve, without_changed_ports
from containerboot.tailscale.bus import Bus
from containerboot.tailscale.localapi import ConfigIsLocked, LocalApi
from containerboot.tailscale.tailnet import Node

HTTPS = Source(Topic.HTTPS)
AdvertisePlan = tuple[frozenset[str], frozenset[str]]  # Those that are served, and those that no longer are.


class ServeApplier(Applier[ServePlan]):
    topic = Topic.SERVE
    failure = "The serve config is not applied yet"
    longest_retry_seconds = 10
    setting = "TS_SERVE_CONFIG"

    def __init__(
        self,
        api: LocalApi,
        bus: Bus,
        troubles: Troubles,
        *,
        file: Fact[Loaded[ServeConfig]] | None,
        accepted: Fact[ServePlan | None],
        receipt: Fact[Served | None],
        stored_bytes: Fact[int | None],
        unlocked_by: Sequence[Fact[Any]],
    ) -> None:
        """With no `file`, what a person stored is in force.

        `accepted` outlives tailscaled. `stored_bytes` is the room that the config takes, or is about to.
        """
        self.inputs, self.refusal_inputs = [file, bus.tailnet] if file else [], (bus.node, *unlocked_by)
        self._api, self._bus, self._troubles = api, bus, troubles
        self._file, self._accepted, self._receipt, self._stored_bytes = file, accepted, receipt, stored_bytes
        self._planned_for: object = None

    async def plan(self) -> ServePlan | None:
        if self._file is None:
            return ServePlan(None, None)
        loaded, node, tailnet = self._file.value, self._bus.node.value, self._bus.tailnet.value
        if loaded.condition is Condition.UNKNOWN or not (node and tailnet and (dns := tailnet.dns)):
            return None
        is_blank = loaded.condition is Condition.ABSENT
        if self._planned_for == (planned_for := (loaded.value, is_blank, node.fqdn, dns.cert_domains)):
            return None
        self._planned_for = planned_for

        def plan(node: Node) -> ServePlan:
            planned = plan_serve(loaded.value, node, dns, is_blank=is_blank)
            if loaded.value and planned.config:
                _name_mistakes(loaded.value, planned.config, node)
            return planned

        return await asyncio.to_thread(plan, node) if loaded.value else plan(node)  # A config may be large.

    async def apply(self, wanted: ServePlan, done: ServePlan | None) -> None:
        try:
            await self._put_wanted_in_force(wanted)
        except Refused as error:
            await self._fall_back(wanted)
            fix = 'Set "Locked": false in the config file' if isinstance(error, ConfigIsLocked) else "Correct it"
            raise Refused(f"tailscaled refused {self.setting}: {error}. {fix}; the last good one stays.") from None

    async def _put_wanted_in_force(self, wanted: ServePlan) -> None:
        await self._put_in_force(wanted)

    async def _fall_back(self, refused: ServePlan) -> None:
        """A new tailscaled whose state is in memory has lost the last good config."""
        if self._receipt.value is None and self._accepted.value:
            with suppress(Refused):
                return await self._put_in_force(self._accepted.value)
        return await self._put_in_force(ServePlan(None, refused.https_endpoint))

    async def _put_in_force(self, plan: ServePlan) -> None:
        last, config, endpoint = self._receipt.value, plan.config, plan.https_endpoint
        if config is None:
            config = await self._stored()
            self._stored_bytes.set(None)
            endpoint = endpoint if config.document or plan.declined else None
        else:
            if last is None and not config.services:  # Only what is stored tells which Services this withdraws.
                last = Served(await self._stored())
            encoded = config.encode()
            self._stored_bytes.set(max(len(encoded), self._stored_bytes.value or 0))
            await self._replace(config, encoded)
            self._stored_bytes.set(len(encoded))
            self._accepted.set(plan)
            if config.document:
                log.info("Serve config applied")
        dropped = last.dropped.union(last.config.services).difference(config.services) if last else frozenset()
        was_applied = bool(plan.config or plan.declined or (last and last.was_applied))
        self._troubles.set(HTTPS, plan.declined)
        self._receipt.set(Served(config, endpoint, dropped, was_applied))

    async def _stored(self) -> ServeConfig:
        with suppress(Refused):
            raw = await self._api.serve_config()
            return (await asyncio.to_thread(parse_serve, raw) if len(raw) > len("null\n") else None) or ServeConfig({})
        return ServeConfig({})

    async def _replace(self, config: ServeConfig, encoded: bytes) -> None:
        """In one step where tailscaled allows it: an advertised Service must never meet an empty config."""
        try:
            await self._api.set_serve_config(encoded)
        except Refused:
            stored = await self._stored()
            halfway = without_changed_ports(stored, config)
            if halfway is None:
                raise
            await self._api.set_serve_config(halfway.encode())
            try:
                await self._api.set_serve_config(encoded)
            except Refused:
                await self._api.set_serve_config(stored.encode())
                raise


def _name_mistakes(given: ServeConfig, filled_in: ServeConfig, node: Node) -> None:
    from containerboot.serve.mistakes import foreign_hosts, likely_mistakes  # Most sidecars have no serve config.

    for mistake in (*likely_mistakes(given), *foreign_hosts(filled_in, node.fqdn.rstrip("."))):
        log.warning(f"TS_SERVE_CONFIG: {mistake}")


class AdvertiseApplier(Applier[AdvertisePlan]):
    topic = Topic.ADVERTISE
    failure = "Services are not advertised yet"

    def __init__(self, api: LocalApi, served: Fact[Served | None], loaded_config: Fact[Any]) -> None:
        self.inputs, self.refusal_inputs = (served,), (loaded_config,)
        self._api, self._served = api, served

    async def plan(self) -> AdvertisePlan | None:
        served = self._served.value
        if served is None:
            return None
        held_back = served.config.unadvertised
        return frozenset(served.config.services) - held_back, served.dropped | held_back

    async def apply(self, wanted: AdvertisePlan, done: AdvertisePlan | None) -> None:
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
