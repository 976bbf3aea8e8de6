"""Answering one query, by the ways that `plan` gives for it."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from containerboot.base.addresses import Address, Endpoint, is_tailnet_address
from containerboot.base.facts import Changes, Fact
from containerboot.features.names import wire
from containerboot.features.names.marks import DNS_PORT, DOCKER_RESOLVER
from containerboot.features.names.plan import (
    Policy,
    Way,
    is_tailnets,
    parents_to_check,
    search_domain_of,
    servers_by_tunnel,
    ways_for,
)
from containerboot.features.names.server import Asker
from containerboot.features.names.upstream import PeerApis, ask_server
from containerboot.features.names.wire import Code, Name, Query
from containerboot.forward.flow_table import original_destination

ANSWER_SECONDS = 4.5  # Clients ask again after 5 s.
TUNNEL_SECONDS = 3  # A query waits this long for a tunnel, so that an app which starts with the node gets its answer.
SERVER_SECONDS = 2  # Then the next server is asked.
SILENT_SECONDS = 30  # A server that gave no answer is asked last for this long.
PUBLIC_SECONDS = 60  # Docker is not asked first for a name that was answered from afar within this time.
MOST_PUBLIC_NAMES = 1000
FAILED_NAMES = 3  # One domain that fails says nothing of the exit node.
MOST_AFAR = 256  # Queries that wait for the tunnel or an answer through it. The rest of the room is for near names.
_COMMON_ENDINGS = (b"com", b"net", b"org", b"io")

Ask = Callable[[Query], Awaitable[bytes]]


class _Sent(NamedTuple):
    """How to go on with a query of ours if Docker or tailscaled passes it on, and so back to us."""

    may_go_on: bool  # To the server that it was meant for. Otherwise it takes the tunnel.
    around_tunnel: bool = False


class Resolver:
    def __init__(self, policy: Fact[Policy]) -> None:
        self._policy = policy
        self._peer_apis = PeerApis()
        self._sent: dict[bytes, _Sent] = {}  # By ID and question.
        self._afar = 0
        self._silent_until: dict[Endpoint, float] = {}
        self._public_until: dict[Name, float] = {}
        self._failed_names: set[Name] = set()  # Through the tunnel, since the last answer.
        self.tunnel_failure = Fact("")

    async def answer(self, query: Query, asker: Asker) -> bytes:
        answer = None
        with suppress(TimeoutError):
            async with asyncio.timeout(ANSWER_SECONDS):
                sent = self._sent.get(_key(query))
                answer = await (self._pass_on(query, asker, sent) if sent else self._resolve(query, asker))
        if answer:
            return query.message[:2] + answer[2:]
        # Some clients give a name up at a failure, where they would go on to their next search domain.
        is_a_guess = search_domain_of(query.name, self._policy.value) and not self._is_near(query, asker)
        return wire.reply(query, Code.NO_SUCH_NAME if is_a_guess else Code.FAILED)

    def _is_near(self, query: Query, asker: Asker) -> bool:
        return ways_for(query, self._policy.value, is_ours=asker.is_ours) == [Way.CONTAINER]

    async def _resolve(self, query: Query, asker: Asker) -> bytes | None:
        """Return the first answer that has the name, or else the first that denies it."""
        tried = set()
        denial = None
        deadline = time.monotonic() + TUNNEL_SECONDS
        while True:
            changes = Changes(self._policy)
            policy = self._policy.value
            was_public = self._public_until.get(query.name, 0) > time.monotonic()
            ways = ways_for(query, policy, is_ours=asker.is_ours, was_public=was_public)
            for way in (each for each in ways if each not in tried):
                tried.add(way)
                answer = await self._try(way, query, asker)
                if answer and wire.code_of(answer) == Code.OK:
                    if Way.DOCKER_ALONE in tried and way is not Way.DOCKER_ALONE:
                        self._note_public(query.name)
                    return answer
                denial = denial or answer
            awaits_tunnel = policy.view.is_closed and not policy.view.tunnel and tried <= {Way.DOCKER_ALONE, Way.SEARCH}
            if not awaits_tunnel or search_domain_of(query.name, policy) or not await self._await(changes, deadline):
                return denial

    async def _await(self, changes: Changes, deadline: float) -> bool:
        """Return whether the policy has changed in time."""
        with suppress(OSError), self._room_afar():
            await changes.wait(deadline - time.monotonic())
        return bool(changes)

    def _note_public(self, name: Name) -> None:
        if len(self._public_until) >= MOST_PUBLIC_NAMES:
            self._public_until.clear()
        self._public_until[name] = time.monotonic() + PUBLIC_SECONDS

    async def _try(self, way: Way, query: Query, asker: Asker) -> bytes | None:
        view = self._policy.value.view
        with suppress(OSError):
            match way:
                case Way.CONTAINER:
                    return await self._ask_container(query, asker)
                case Way.SEARCH:
                    return await self._search(query, asker)
                case Way.DOCKER_ALONE:
                    answer = await self._ask(DOCKER_RESOLVER, wire.with_unknown_signature(query), asker, _Sent(False))
                    return answer if wire.code_of(answer) == Code.OK else None
                case Way.DOCKER_FROM_HERE:
                    return await self._ask(DOCKER_RESOLVER, query, asker, _Sent(may_go_on=False))
                case Way.TAILSCALED if view.tailscaled:
                    with self._room_afar():
                        sent = _Sent(may_go_on=is_tailnets(query.name, view) or not view.is_closed)
                        return await self._ask(view.tailscaled, query, asker, sent)
                case Way.TUNNEL:
                    return await self._ask_tunnel(query, asker)
        return None

    async def _pass_on(self, query: Query, asker: Asker, sent: _Sent) -> bytes | None:
        with suppress(OSError):
            if sent.may_go_on:
                server = _meant_for(asker)
                around_tunnel = sent.around_tunnel and not is_tailnet_address(Address(server.host))
                return await ask_server(server, query, over_tcp=asker.over_tcp, around_tunnel=around_tunnel)
            deadline = time.monotonic() + TUNNEL_SECONDS
            while not self._policy.value.view.tunnel and await self._await(Changes(self._policy), deadline):
                continue
            return await self._ask_tunnel(query, asker)
        return None

    async def _ask_container(self, query: Query, asker: Asker) -> bytes:
        policy = self._policy.value
        if policy.view.is_closed and not asker.is_ours:
            for parent in parents_to_check(query.name, policy):
                if not await self._may_exist(parent, asker):
                    return wire.reply(query, Code.NO_SUCH_NAME)
        return await self._ask_any_server(query, asker)

    async def _may_exist(self, name: Name, asker: Asker) -> bool:
        async def is_denied(asked: Name) -> bool:
            return (
                wire.code_of(await self._ask_any_server(wire.ask_for(asked, wire.Type.A), asker)) == Code.NO_SUCH_NAME
            )

        if not await is_denied(name):
            return True
        services = (b"svc", *self._policy.value.network.cluster_domain)
        # kube-dns denies every namespace, even the one that each cluster has.
        return name[1:] == services and name[0] not in _COMMON_ENDINGS and await is_denied((b"default", *services))

    async def _search(self, query: Query, asker: Asker) -> bytes | None:
        for domain in self._policy.value.network.own_search:
            with suppress(ValueError):  # The name has become too long.
                longer = wire.ask_for((*query.name, *domain), query.type)
                if wire.code_of(answer := await self._ask_container(longer, asker)) == Code.OK:
                    return wire.reply_with_records_of(query, longer, answer)
        return None

    async def _ask_any_server(self, query: Query, asker: Asker) -> bytes:
        """Ask the container's servers. If resolv.conf names only a program in this network, ask whom that meant."""
        servers = self._policy.value.network.servers or [Address(_meant_for(asker).host)]
        sent = _Sent(may_go_on=True, around_tunnel=True)
        asks = [(Endpoint(each, DNS_PORT), partial(self._ask, each, asker=asker, sent=sent)) for each in servers]
        return await self._first_answer(query, asks)

    async def _ask_tunnel(self, query: Query, asker: Asker) -> bytes:
        policy = self._policy.value
        if not (tunnel := policy.view.tunnel):
            raise ConnectionRefusedError

        def by_dns(server: Endpoint) -> tuple[Endpoint, Ask]:
            return server, partial(ask_server, server, over_tcp=asker.over_tcp, around_tunnel=False)

        asks = [by_dns(Endpoint(each, DNS_PORT)) for each in servers_by_tunnel(policy)]
        asks += [(each, partial(self._peer_apis.ask, each)) for each in tunnel.peer_apis]
        with self._room_afar():
            try:
                answer = await self._first_answer(_with_new_id(query), [*asks, *map(by_dns, tunnel.servers)])
            except OSError as error:
                if len(self._failed_names) < FAILED_NAMES:
                    self._failed_names.add(query.name[-2:])
                if len(self._failed_names) == FAILED_NAMES:
                    self.tunnel_failure.set(error.strerror or str(error) or "no answer came")
                raise
        self._failed_names.clear()
        self.tunnel_failure.set("")
        return answer

    async def _first_answer(self, query: Query, asks: Sequence[tuple[Endpoint, Ask]]) -> bytes:
        """Only silence leads to the next server. An error may be DNSSEC's verdict, which must stand."""
        now = time.monotonic()
        failure = OSError("no resolver is known")
        for server, ask in sorted(asks, key=lambda each: self._silent_until.get(each[0], 0) > now):
            try:
                async with asyncio.timeout(SERVER_SECONDS if len(asks) > 1 else ANSWER_SECONDS - 0.2):
                    return await ask(query)
            except OSError as error:
                if len(asks) > 1:
                    self._silent_until[server] = now + SILENT_SECONDS
                failure = error
        raise failure

    async def _ask(self, server: Address, query: Query, asker: Asker, sent: _Sent) -> bytes:
        """Ask a server that may pass the query on from this network. Its new ID tells it from the client's next try."""
        query = _with_new_id(query)
        around_tunnel = sent.around_tunnel and not is_tailnet_address(server)
        self._sent[_key(query)] = sent
        try:
            return await ask_server(
                Endpoint(server, DNS_PORT), query, over_tcp=asker.over_tcp, around_tunnel=around_tunnel
            )
        finally:
            self._sent.pop(_key(query), None)

    @contextmanager
    def _room_afar(self) -> Iterator[None]:
        if self._afar >= MOST_AFAR:
            raise BlockingIOError
        self._afar += 1
        try:
            yield
        finally:
            self._afar -= 1


def _key(query: Query) -> bytes:
    return query.message[:2] + query.question.lower()


def _with_new_id(query: Query) -> Query:
    step = 1 + int.from_bytes(os.urandom(4)) % 0xFFFF
    return query._replace(message=((int.from_bytes(query.message[:2]) + step) & 0xFFFF).to_bytes(2) + query.message[2:])


def _meant_for(asker: Asker) -> Endpoint:
    """Return the server to which a query was sent, before our rules changed that."""
    server = original_destination("tcp" if asker.over_tcp else "udp", asker.listener, asker.client)
    if not server or server == asker.listener:
        raise ConnectionRefusedError
    return server
