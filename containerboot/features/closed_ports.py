"""Userspace mode: keeping peers from tailscaled's own proxies and debug pages. serve/closed_ports.py says how."""

import asyncio
from collections.abc import Iterator

from containerboot.base import log
from containerboot.base.converge import TICK_SECONDS, Applier
from containerboot.base.errors import Refused
from containerboot.base.facts import Fact
from containerboot.base.tasks import Job
from containerboot.base.troubles import Lack, Topic
from containerboot.features import Feature
from containerboot.features.context import Context, DaemonRun
from containerboot.serve.closed_ports import with_closed_ports
from containerboot.serve.model import parse_stored
from containerboot.tailscale.bus import Bus
from containerboot.tailscale.localapi import LocalApi

AUDIT_SECONDS = TICK_SECONDS  # `tailscale serve reset` opens them.


class ClosedPorts(Feature):
    """With no such port, it only opens those that an earlier start has closed."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._ports = context.settings.closed_ports
        self._closed_for: Fact[str | None] = Fact(None)  # The receipt: the ID of the node.

    def login_loops(self, run: DaemonRun) -> Iterator[Job]:
        self._closed_for.set(None)
        if self._ports or not self._context.settings.serves:  # A source of serve config opens them too.
            applier = ClosedPortsApplier(self._context.api, run.bus, self._ports, self._closed_for)
            yield self._context.keep(applier, run.troubles)

    def lacks(self, run: DaemonRun) -> Iterator[Lack]:
        if self._ports and self._closed_for.value is None:
            yield Lack(Topic.CLOSED_PORTS, "tailscaled's proxy and debug ports are not closed to peers yet")


class ClosedPortsApplier(Applier[str]):
    topic = Topic.CLOSED_PORTS
    failure = "The ports of tailscaled's proxies and debug pages are not as the settings say yet"
    longest_retry_seconds = 5

    def __init__(self, api: LocalApi, bus: Bus, ports: tuple[int, ...], receipt: Fact[str | None]) -> None:
        self.inputs = (bus.tailnet,)
        self.voided_by = (bus.profiles,)
        self.refusal_inputs = (api.reloads,)
        self.audit_seconds = AUDIT_SECONDS if ports else None
        self._api = api
        self._tailnet = bus.tailnet
        self._ports = ports
        self._receipt = receipt

    async def plan(self) -> str | None:
        """A serve config needs only a map, which comes before the node runs and any peer has a way to it."""
        tailnet = self._tailnet.value
        return tailnet.node.id if tailnet and tailnet.node else None

    async def apply(self, wanted: str, done: str | None) -> None:
        try:
            if change := await self._change():
                await self._api.set_serve_config(change[0], if_unchanged_since=change[1])
                log.info(f"Closed to peers: {', '.join(map(str, self._ports)) or 'no port'}")
        except Refused as error:
            if self._ports:
                raise Refused(
                    f"Peers can use tailscaled's proxy or debug pages on port {self._ports[0]}, since that cannot be"
                    f' closed: {error}. Set "Locked": false in the config file, or listen on 127.0.0.2.'
                ) from None
        self._receipt.set(wanted)

    async def is_intact(self, done: str) -> bool:
        return await self._change() is None

    async def _change(self) -> tuple[bytes, str] | None:
        """Return the config to write and the version that it is made from, or None if the stored one is right."""
        raw, version = await self._api.versioned_serve_config()
        if not (self._ports or b"containerboot.invalid" in raw):
            return None
        stored = await asyncio.to_thread(parse_stored, raw)
        wanted = with_closed_ports(stored, self._ports)
        return None if wanted == stored else (wanted.encode(), version)
