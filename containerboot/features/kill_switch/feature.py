"""Keeping the kill switch in force, whatever tailscaled is doing."""

import asyncio
import socket
from collections.abc import Iterator
from typing import NoReturn

from containerboot.base import log
from containerboot.base.addresses import EXIT_ROUTES, Address
from containerboot.base.converge import Applier, retry, until_tick
from containerboot.base.errors import Transient
from containerboot.base.facts import Changes, Fact, until
from containerboot.base.resolver import Lookup, follow_name
from containerboot.base.tasks import Job, Worker
from containerboot.base.troubles import Effect, Lack, Source, Topic
from containerboot.features import Feature
from containerboot.features.context import Context, DaemonRun
from containerboot.features.kill_switch.apply import KillSwitchWriter
from containerboot.features.kill_switch.nat import NatWriter, plan_redirects
from containerboot.features.kill_switch.plan import KillSwitchRules
from containerboot.tailscale.exit_node import Unseen
from containerboot.tailscale.localapi import ExitNode
from containerboot.tailscale.supervised import SupervisedDaemon

AUDIT_SECONDS = 1.5  # With the time to write them, the rules are back within 2 s.
LOOKUP_SECONDS = 30
LOOKUP_RETRY_SECONDS = 2
HOLD_SOCKET = "\0containerboot-kill-switch"  # native/hold.c starts the app once this abstract socket is bound.
NAT = Source(Topic.KILL_SWITCH, effect=Effect.LOGGED)
_WHY_UNSEEN = {
    Unseen.NOT_CHECKED: "the exit node is not checked yet",
    Unseen.NOT_SET: "no exit node is set, so the kill switch stops the app's traffic. Restart, or set one",
    Unseen.NOT_VISIBLE: "the exit node is not visible. Check that it is in the tailnet, and that the ACLs allow it",
    Unseen.NO_ANSWER: "the exit node cannot be checked, since tailscaled does not answer",
}


class KillSwitch(Feature):
    def __init__(self, context: Context, writer: KillSwitchWriter) -> None:
        self._context = context
        self._writer = writer
        self._worker = Worker("kill switch")
        self._nat = NatWriter(writer.keeper)
        self._api_server = Fact(Lookup())
        self._api_addresses = Fact(writer.api_addresses)
        self._daemon: SupervisedDaemon | None = None
        self._rules_in_place = Fact(True)  # Preflight has written them.

    def container_loops(self) -> Iterator[Job]:
        applier = KillSwitchApplier(self._writer, self._worker, self._rules_in_place, self._api_addresses)
        yield self._context.keep(applier, self._context.troubles)
        yield self._keep_nat()
        if name := self._writer.api_server_name:
            yield follow_name(name, self._api_server, lambda _: LOOKUP_SECONDS, LOOKUP_SECONDS, LOOKUP_RETRY_SECONDS)
            yield self._let_api_server_pass()

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        self._daemon = run.daemon
        yield _release_apps(self._rules_in_place, run.exit_node)

    def lacks(self, run: DaemonRun) -> Iterator[Lack]:
        if not self._rules_in_place.value:
            yield Lack(Topic.KILL_SWITCH, "the kill switch's rules are being put back", Effect.UNHEALTHY)
        if fault := _why_unusable(run.exit_node.value):
            yield Lack(Topic.ROUTE, fault, Effect.UNHEALTHY, since=run.exit_node.changed_at)

    async def _let_api_server_pass(self) -> NoReturn:
        """Let the addresses of an API server that has only a name pass, as its address would."""
        while True:
            changes = Changes(self._api_server)
            if addresses := self._api_server.value.addresses:
                self._api_addresses.set(addresses)
            await changes.wait()

    async def _keep_nat(self) -> NoReturn:
        settings = self._context.settings
        # Such a proxy sends on all that arrives.
        takes_udp = settings.follows_peers or settings.target_ip or settings.cluster_traffic_ip

        def keep(daemon_pid: int) -> None:
            redirects = plan_redirects(settings.tunnel, daemon_pid) if daemon_pid and not takes_udp else frozenset()
            self._nat.keep(self._writer.plan(), redirects)

        async def attempt() -> None:
            await self._worker.run(keep, self._daemon.process.pid if self._daemon else 0)

        while True:
            await retry(self._context.troubles, "make published UDP ports answer", attempt, 30, NAT)
            await asyncio.sleep(until_tick(AUDIT_SECONDS) + 0.1)  # Just after the audit has read the firewall.


class KillSwitchApplier(Applier[KillSwitchRules]):
    topic = Topic.KILL_SWITCH
    failure = "The kill switch's rules cannot be written, so the app's traffic may leak"
    audit_seconds = AUDIT_SECONDS
    longest_retry_seconds = 0.5

    def __init__(
        self,
        writer: KillSwitchWriter,
        worker: Worker,
        rules_in_place: Fact[bool],
        api_addresses: Fact[frozenset[Address]],
    ) -> None:
        self.inputs = (api_addresses,)
        self._writer = writer
        self._worker = worker
        self._rules_in_place = rules_in_place
        self._api_addresses = api_addresses

    async def plan(self) -> KillSwitchRules:
        """Plan from the interfaces as they are now, since the container may join another network at any time."""
        self._writer.api_addresses = self._api_addresses.value
        return await self._worker.run(self._writer.plan)

    async def apply(self, wanted: KillSwitchRules, done: KillSwitchRules | None) -> None:
        is_in_place = False
        try:
            is_in_place = await self._worker.run(self._writer.write, wanted)
        finally:
            self._rules_in_place.set(is_in_place)
        if not is_in_place:
            raise Transient("something else removes them at once. Find what flushes the firewall")

    async def is_intact(self, done: KillSwitchRules) -> bool:
        self._rules_in_place.set(await self._worker.run(self._writer.is_intact))
        if not self._rules_in_place.value:
            log.warning("Something else changed the kill switch's rules. Putting them back.")
        return self._rules_in_place.value


def _why_unusable(peer: ExitNode | Unseen) -> str:
    if isinstance(peer, Unseen):
        return _WHY_UNSEEN[peer]
    if EXIT_ROUTES[0] not in (peer.routes or ()):
        return f"{peer.name.rstrip('.')} is no exit node now. Have it advertise itself as one, and approve that"
    return "" if peer.online else f"the exit node {peer.name.rstrip('.')} is offline. Start it"


async def _release_apps(rules_in_place: Fact[bool], exit_node: Fact[ExitNode | Unseen]) -> NoReturn:
    """Keep HOLD_SOCKET bound while the kill switch's rules are in and the exit node works."""

    def is_safe() -> bool:
        return rules_in_place.value and not _why_unusable(exit_node.value)

    while True:
        await until(is_safe, rules_in_place, exit_node)
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sign:
                sign.bind(HOLD_SOCKET)
                await until(lambda: not is_safe(), rules_in_place, exit_node)
        except OSError:  # No descriptor is left, or another node on this network has bound it.
            await asyncio.sleep(AUDIT_SECONDS)
