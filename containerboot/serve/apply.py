"""tailscaled's serve config. Others write it too, so we write when our plan changes and never to undo theirs."""

import asyncio
from contextlib import suppress
from typing import Any, NamedTuple

from containerboot.base import log
from containerboot.base.converge import Applier
from containerboot.base.errors import Refused, Transient
from containerboot.base.facts import Fact
from containerboot.base.troubles import Source, Topic, Troubles
from containerboot.serve.closed_ports import with_closed_ports, without_closed_ports
from containerboot.serve.model import ServeConfig, parse_stored
from containerboot.serve.plan import Served, ServePlan, without_changed_ports
from containerboot.tailscale.bus import Bus
from containerboot.tailscale.localapi import ConfigIsLocked, LocalApi

HTTPS = Source(Topic.HTTPS)
_NO_SITE = "containerboot.invalid:1"


class ServeTarget(NamedTuple):
    """The tailscaled that a serve config is written to, and where the result is noted."""

    api: LocalApi
    bus: Bus
    troubles: Troubles
    accepted: Fact[ServePlan | None]  # The last plan that any tailscaled of this container took.
    receipt: Fact[Served | None]
    stored_bytes: Fact[int | None]  # The room that the config takes in the state, or is about to.
    loaded_config: Fact[Any]  # A config file can lock the serve config, and a new one can unlock it.
    closed_ports: tuple[int, ...]  # Every write keeps these closed.


class ServeApplier(Applier[ServePlan]):
    """Takes what a person has stored as being in force. Each source of a serve config is a subclass with a `plan`."""

    topic = Topic.SERVE
    failure = "The serve config is not applied yet"
    longest_retry_seconds = 10
    setting = "TS_SERVE_CONFIG"

    def __init__(self, target: ServeTarget) -> None:
        self._api = target.api
        self._bus = target.bus
        self._troubles = target.troubles
        self._accepted = target.accepted
        self._receipt = target.receipt
        self._stored_bytes = target.stored_bytes
        self._closed_ports = target.closed_ports
        self.inputs = ()
        self.refusal_inputs = (target.bus.node, target.loaded_config)
        self.voided_by = (target.bus.profiles,)
        self._has_failed_write = False

    async def plan(self) -> ServePlan | None:
        return ServePlan(None, None)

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
        """After a refusal, put the last good config in force: a new tailscaled with state in memory has lost it."""
        if self._receipt.value is None and self._accepted.value:
            with suppress(Refused):
                return await self._put_in_force(self._accepted.value)
        return await self._put_in_force(ServePlan(None, refused.https_endpoint))

    async def _put_in_force(self, plan: ServePlan) -> None:
        last = self._receipt.value
        config = plan.config
        endpoint = plan.https_endpoint
        if config is None:
            config = await self._stored()
            self._stored_bytes.set(None)
            endpoint = endpoint if config.document or plan.declined else None
        else:
            if last is None and not config.services:  # Only what is stored tells which Services this withdraws.
                last = Served(await self._stored())
            encoded = config.encode()
            self._stored_bytes.set(max(len(encoded), self._stored_bytes.value or 0))
            await self._replace(config)
            self._stored_bytes.set(len(encoded))
            self._accepted.set(plan)
            if config.document:
                log.info("Serve config applied")
        dropped = last.dropped.union(last.config.services).difference(config.services) if last else frozenset()
        was_applied = bool(plan.config or plan.declined or (last and last.was_applied))
        self._troubles.set(HTTPS, plan.declined)
        self._receipt.set(Served(config, endpoint, dropped, was_applied))

    async def _stored(self) -> ServeConfig:
        return without_closed_ports(await self._stored_whole())

    async def _stored_whole(self) -> ServeConfig:
        with suppress(Refused):
            raw = await self._api.serve_config()
            if len(raw) > len("null\n"):
                return (await asyncio.to_thread(parse_stored, raw)).with_site(_NO_SITE, None)
        return ServeConfig({})

    async def _replace(self, config: ServeConfig) -> None:
        """Replace the stored config, in one step if tailscaled allows it, so that no Service meets an empty config."""
        config = with_closed_ports(config, self._closed_ports)
        encoded = config.encode()
        try:
            await self._write(config, encoded)
        except Refused:
            stored = await self._stored_whole()
            halfway = without_changed_ports(stored, config)
            if halfway is None:
                raise
            await self._api.set_serve_config(halfway.encode())
            try:
                await self._api.set_serve_config(encoded)
            except Refused:
                await self._api.set_serve_config(stored.encode())
                raise

    async def _write(self, config: ServeConfig, encoded: bytes) -> None:
        """Write a config so that success means that it is stored.

        After a write has failed, tailscaled's file store takes the same bytes for stored, and writes nothing. So a
        retry goes by way of another config that means the same.
        """
        try:
            await self._api.set_serve_config(encoded)
            if self._has_failed_write:
                with suppress(Transient):
                    await self._api.set_serve_config(config.with_site(_NO_SITE, {}).encode())
                await self._api.set_serve_config(encoded)
        except Transient:
            self._has_failed_write = True
            with suppress(Transient, Refused):
                await self._api.set_serve_config(encoded)  # On a full disk this closes access until a restart.
            raise
        self._has_failed_write = False
