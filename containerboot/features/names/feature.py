"""Running the resolver, and keeping its rules in force, for as long as the kill switch or TS_ACCEPT_DNS needs it."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, NoReturn

from containerboot.base import log
from containerboot.base.converge import Applier, retry, until_tick
from containerboot.base.errors import Problem, Transient
from containerboot.base.facts import Changes, Fact
from containerboot.base.tasks import Job, first_to_end
from containerboot.base.troubles import Effect, Lack, Source, Topic
from containerboot.features import Feature
from containerboot.features.context import Context, DaemonRun
from containerboot.features.kill_switch.plan import GROUP
from containerboot.features.names.listeners import Listeners
from containerboot.features.names.network import read_network
from containerboot.features.names.plan import Policy, View, plan_redirects
from containerboot.features.names.resolver import Resolver
from containerboot.features.names.rules import Redirects, names_rules
from containerboot.features.names.server import Server
from containerboot.features.names.view import TAILSCALES_DOMAINS, hosts_of, next_view
from containerboot.features.names.wire import as_name
from containerboot.forward.tables import AUDIT_SECONDS, Tables
from containerboot.tailscale.localapi import ExitNode

LISTENING = Source(Topic.DNS, "listening")
AFAR = Source(Topic.DNS, "through the exit node", Effect.NOTICE)
_PROXY_VARIABLES = ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy")


class BehindSwitch(NamedTuple):
    is_closed: Fact[bool]
    repairs: Fact[int]  # What has flushed the kill switch's rules has probably flushed ours.
    subnets: Fact[tuple[str, ...]]
    listeners: Listeners
    free_group: int | None
    first_view: View


class Names(Feature):
    def __init__(self, context: Context, tables: Tables, switch: BehindSwitch | None) -> None:
        settings = context.settings
        self._context = context
        self._tables = tables
        self._switch = switch
        self._listeners = Fact(switch.listeners if switch else None)
        api_server = settings.api_server.host if settings.api_server else ""
        proxies = (os.environ.get(name, "") for name in _PROXY_VARIABLES)
        login_names = hosts_of(
            [*TAILSCALES_DOMAINS, settings.login.flags.get("login-server", ""), api_server, *proxies]
        )
        view = switch.first_view if switch else View(is_closed=False, accepts_dns=True)
        network = read_network()
        knows_daemon = bool(
            switch and switch.listeners.for_own and switch.free_group == GROUP and not network.has_local_server
        )
        suffixes = frozenset(map(as_name, settings.bypass.suffixes))
        self._policy = Fact(Policy(network, view._replace(login_names=login_names), suffixes, (), knows_daemon))
        self._starts = Fact(0)  # At each, tailscaled puts its own rules ahead of ours.
        self._applier = RedirectApplier(context, tables, self._policy, self._listeners, switch, self._starts)

    def container_loops(self) -> Iterator[Job]:
        yield self._serve()
        yield self._context.keep(self._applier, self._context.troubles)
        yield self._follow_network()

    def login_loops(self, run: DaemonRun) -> Iterator[Job]:
        yield self._follow_node(run)
        if self._switch and not self._policy.value.knows_daemon:
            yield self._follow_relays(run)

    def lacks(self, run: DaemonRun) -> Iterator[Lack]:
        if _is_needed(self._policy.value.view) and not self._applier.is_current:
            yield Lack(Topic.DNS, "the rules that send DNS queries to our resolver are not in force yet")

    async def after_stop(self) -> None:
        """Behind the kill switch the rules stay, so that names fail and do not leak."""
        if self._applier.written and not self._policy.value.view.is_closed:
            await self._tables.remove(names_rules(self._applier.written))

    def _see(self, view: View) -> None:
        self._policy.set(self._policy.value._replace(view=view))

    async def _serve(self) -> None:
        await self._policy.until(lambda policy: _is_needed(policy.view))
        if not self._switch:
            await self._context.leftovers_are_gone.until(bool)  # Their removal would take our rules too.

        async def listen() -> Listeners:
            return self._listeners.value or Listeners(with_own=False)

        listeners = await retry(self._context.troubles, "resolve the container network's names", listen, 30, LISTENING)
        self._listeners.set(listeners)
        if not self._switch:
            log.info("tailscaled has replaced the DNS server, so our resolver keeps this network's names working")
        resolver = Resolver(self._policy)
        await first_to_end(
            Server(listeners.for_apps, resolver.answer, is_ours=False).run(),
            Server(listeners.for_own, resolver.answer, is_ours=True).run(),
            self._name_failures(resolver.tunnel_failure),
        )

    async def _name_failures(self, failure: Fact[str]) -> NoReturn:
        while True:
            changes = Changes(failure)
            fix = "Check the DNS server of the exit node's machine, and that the ACLs let this node use the exit node."
            reason = failure.value and f"Names fail, since the exit node does not resolve them: {failure.value}. {fix}"
            self._context.troubles.set(AFAR, reason, gist="failing")
            await changes.wait()

    async def _follow_network(self) -> NoReturn:
        """An engine may change resolv.conf, as when the container joins another network."""
        switch = self._switch
        while True:
            changes = Changes(switch.is_closed, switch.subnets) if switch else Changes()
            network = read_network()
            policy = self._policy.value
            if network.servers:
                policy = policy._replace(network=network)
            if switch:
                own_ranges = (*switch.subnets.value, *self._context.settings.bypass.ranges)
                policy = policy._replace(
                    view=policy.view._replace(is_closed=switch.is_closed.value), own_ranges=own_ranges
                )
            self._policy.set(policy)
            await changes.wait(until_tick(AUDIT_SECONDS))

    async def _follow_node(self, run: DaemonRun) -> NoReturn:
        try:
            while True:
                changes = Changes(run.bus.tailnet, run.exit_node)
                tailnet = run.bus.tailnet.value
                before = self._policy.value.view
                view = next_view(before, tailnet, seen if isinstance(seen := run.exit_node.value, ExitNode) else None)
                control = hosts_of([tailnet.prefs.control_url] if tailnet else [])
                self._see(view._replace(login_names=view.login_names | control))
                if view.tailscaled and view.accepts_dns and not before.tailscaled:
                    self._starts.set(self._starts.value + 1)
                await changes.wait()
        finally:
            self._see(next_view(self._policy.value.view, None, None))

    async def _follow_relays(self, run: DaemonRun) -> NoReturn:
        """A relay of the tailnet's own may have only a name."""
        await run.bus.tailnet.until(lambda tailnet: tailnet and tailnet.node)
        while True:
            with suppress(Problem):
                relays = hosts_of(await self._context.api.relay_names())
                view = self._policy.value.view
                self._see(view._replace(login_names=view.login_names | relays))
            await asyncio.sleep(until_tick(5 * AUDIT_SECONDS))


def _is_needed(view: View) -> bool:
    return view.is_closed or view.replaces_servers


class RedirectApplier(Applier[Redirects]):
    topic = Topic.DNS
    failure = "Names fail, since the rules that send DNS queries to our resolver cannot be written"
    audit_seconds = AUDIT_SECONDS
    first_audit_seconds = 1
    longest_retry_seconds = 2

    def __init__(
        self,
        context: Context,
        tables: Tables,
        policy: Fact[Policy],
        listeners: Fact[Listeners | None],
        switch: BehindSwitch | None,
        starts: Fact[int],
    ) -> None:
        self.inputs = policy, listeners
        self.voided_by = (starts, switch.repairs) if switch else (starts,)
        self.written: Redirects | None = None
        self._since_write = Changes(*self.voided_by)
        self._settings = context.settings
        self._tables = tables
        self._policy = policy
        self._listeners = listeners

    @property
    def is_current(self) -> bool:
        return bool(self.written and self.written == self._wanted() and not self._since_write)

    def _wanted(self) -> Redirects | None:
        policy = self._policy.value
        listeners = self._listeners.value
        if not listeners:
            return None
        return plan_redirects(self._settings, policy.network, policy.view, listeners.where)

    async def plan(self) -> Redirects | None:
        return self._wanted()

    async def apply(self, wanted: Redirects, done: Redirects | None) -> None:
        since_write = Changes(*self.voided_by)
        if not wanted.servers:
            await self._tables.remove(names_rules(wanted))
        elif not await self._tables.write(names_rules(wanted)):
            raise Transient("something else removes them at once. Find what flushes the firewall")
        self.written = wanted
        self._since_write = since_write

    async def is_intact(self, done: Redirects) -> bool:
        return not done.servers or await self._tables.is_intact(names_rules(done))
