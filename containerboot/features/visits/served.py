"""The evidence on what tailscaled serves: its log has the failures, and its connections to backends the passes."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress

from containerboot.base.addresses import Endpoint, maybe_address
from containerboot.base.errors import Transient
from containerboot.base.facts import Fact
from containerboot.base.resolver import resolve
from containerboot.base.tasks import first_to_end
from containerboot.features.visits import sockets
from containerboot.features.visits.blame import Closed, blame
from containerboot.features.visits.plan import MOST_PLACES, SOME_SITE, Failure
from containerboot.features.visits.sockets import Connection
from containerboot.forward.netlink import events
from containerboot.serve.backend_address import parse_backend
from containerboot.serve.model import ServeConfig
from containerboot.tailscale.failed_visits import GAVE_UP, FailedVisit, Stage

LOOKUP_SECONDS = 1.5
MOST_NAMES = 100
MOST_REMEMBERED = 500
MOST_ERRORS = 8  # Different ones that name no backend, between two looks.
HANDSHAKE_TURNS = 2


class ServedVisits:
    def __init__(self) -> None:
        self.is_in_doubt = Fact(False)
        self._named: dict[tuple[str, int, Stage], tuple[FailedVisit, int]] = {}  # The last, and how many.
        self._unnamed: deque[tuple[float, FailedVisit]] = deque(maxlen=MOST_REMEMBERED)
        self._unnamed_count = 0
        self._closed: deque[Closed] = deque(maxlen=MOST_REMEMBERED)
        self._turns_when_open: dict[bytes, int] | None = None  # By cookie. None while passes are not counted.
        self._connections = Counter[Endpoint]()  # New ones that a backend has accepted, since the last look.
        self._requests = Counter[Endpoint]()  # An estimate, since one connection may carry many.
        self._routes = _Routes(ServeConfig({}))

    def note(self, visit: FailedVisit) -> None:
        key = visit.host, visit.port, visit.stage
        if not visit.host:
            self._unnamed.append((time.monotonic(), visit))
            self._unnamed_count += 1
        elif key in self._named or len(self._named) < MOST_PLACES:
            self._named[key] = visit, self._named.get(key, (visit, 0))[1] + 1

    async def count_while_in_doubt(self) -> None:
        while True:
            await self.is_in_doubt.until(bool)
            with suppress(OSError):  # Where the kernel cannot tell, probes stand in for passes.
                await first_to_end(self._count_closed(), self.is_in_doubt.until(lambda is_so: not is_so))
            await self.is_in_doubt.until(lambda is_so: not is_so)

    async def _count_closed(self) -> None:
        try:
            with sockets.listen_for_closed() as listener:
                found = await asyncio.to_thread(sockets.open_connections)
                self._turns_when_open = {each.cookie: each.turns for each in found}
                async for batch in events(listener):
                    for connection in filter(None, map(sockets.parse, batch)):
                        self._count(connection, self._turns_when_open.pop(connection.cookie, None), is_closed=True)
        finally:
            self._turns_when_open = None
            self._closed.clear()
            self._connections.clear()
            self._requests.clear()

    def _count(self, connection: Connection, turns_before: int | None, *, is_closed: bool) -> None:
        remote = connection.remote
        if remote.port not in self._routes.ports or not connection.was_accepted:
            return
        if turns_before is None:
            self._connections[remote] += 1
        if turns_before:
            self._requests[remote] += connection.turns - turns_before
        elif connection.was_answered or (is_closed and connection.has_asked):
            self._requests[remote] += max(connection.turns - HANDSHAKE_TURNS, 1)
        if is_closed and connection.has_asked:
            self._closed.append(Closed(time.monotonic(), remote, connection.was_answered))

    def follow(self, config: ServeConfig | None) -> None:
        if config and config is not self._routes.config:
            self._routes = _Routes(config)

    def backends_of(self, subject: str) -> frozenset[str]:
        return frozenset(self._routes.by_subject.get(subject, ()))

    async def look(self) -> tuple[list[tuple[Failure, int]], Mapping[str, int] | None]:
        """Return each failure since the last look with its count, and by subject the passes, if those are known."""
        routes = self._routes
        await routes.look_up_names()
        is_counted = await self._count_open()
        failures = []
        ended_connections = Counter[str]()  # Each of these failures took a connection, which is so no pass.
        for visit, count, backends in self._located():
            for backend in backends:
                probe = backend if visit.stage is Stage.DIAL else ""
                failures += [(Failure(each, backend, visit.error, probe), count) for each in routes.subjects[backend]]
                ended_connections[backend] += count * (visit.stage is Stage.EXCHANGE)
            if not backends:
                failures.append((Failure(routes.only_subject or SOME_SITE, "", visit.error), count))
        passes = Counter[str]()
        for remote in self._connections.keys() | self._requests.keys():
            for backend in routes.at(*remote):
                carried = self._connections if backend.startswith("tcp:") else self._requests
                for subject in (*routes.subjects[backend], SOME_SITE):
                    passes[subject] += max(carried[remote] - ended_connections[backend], 0)
        self._connections.clear()
        self._requests.clear()
        return failures, passes if is_counted else None

    def shows_passes(self, subject: str) -> bool:
        """Return whether each visit that passes leaves a trace. One to a Unix socket, a file or a text does not."""
        backends = self._routes.subjects.keys() if subject == SOME_SITE else self.backends_of(subject)
        return bool(backends) and self._routes.untraced.isdisjoint(backends)

    async def _count_open(self) -> bool:
        with suppress(OSError):
            found = await asyncio.to_thread(sockets.open_connections)
            if (before := self._turns_when_open) is not None:
                for connection in found:
                    self._count(connection, before.get(connection.cookie), is_closed=False)
                self._turns_when_open = {each.cookie: each.turns for each in found}
                return True
        return False

    def _located(self) -> Iterator[tuple[FailedVisit, int, Sequence[str]]]:
        """Yield each failure with its count and its backends. An error such as EOF names none."""
        routes = self._routes
        for visit, count in self._named.values():
            if backends := routes.at(visit.host, visit.port):
                yield visit, count, backends
        times: dict[FailedVisit, list[float]] = {}
        for at, visit in self._unnamed:
            times.setdefault(visit, []).append(at)
        weight = round(self._unnamed_count / (len(self._unnamed) or 1))
        for visit, failed_at in sorted(times.items(), key=lambda each: -len(each[1]))[:MOST_ERRORS]:
            yield from ((visit, count * weight, backends) for count, backends in self._blamed(visit, failed_at))
        self._named.clear()
        self._unnamed.clear()
        self._unnamed_count = 0
        self._closed.clear()

    def _blamed(self, visit: FailedVisit, failed_at: list[float]) -> Iterator[tuple[int, Sequence[str]]]:
        routes = self._routes
        is_silence = visit.error in (GAVE_UP, "EOF")
        possible = {each for each in routes.subjects if _can_cause(each, visit)}
        closed = [each for each in self._closed if not (is_silence and each.was_answered)]
        left = len(failed_at)
        for remote, count in blame(failed_at, [each for each in closed if routes.at(*each.remote, among=possible)]):
            left -= count
            yield count, routes.at(*remote, among=possible)
        if left and visit.error != GAVE_UP:  # People also leave a page that works.
            yield left, list(possible) if len(possible) == 1 else []


def _can_cause(backend: str, visit: FailedVisit) -> bool:
    if visit.stage is not Stage.EXCHANGE or backend.startswith("tcp:"):
        return False
    return backend.startswith("https:" if "x509: " in visit.error else "https" if visit.error[:5] == "tls: " else "")


class _Routes:
    """A serve config's backends, by the addresses and names that errors and connections have."""

    def __init__(self, config: ServeConfig) -> None:
        self.config = config
        self.subjects: dict[str, set[str]] = {}  # By backend.
        self.by_subject: dict[str, set[str]] = {}
        self.untraced: set[str] = set()
        self._as_written: dict[tuple[str, int], list[str]] = {}
        self._as_resolved: dict[tuple[str, int], list[str]] = {}
        for route in config.routes():
            self.subjects.setdefault(route.backend, set()).add(route.service)
            self.by_subject.setdefault(route.service, set()).add(route.backend)
        for backend in self.subjects:
            with suppress(ValueError):
                _, host, port, _ = parse_backend(backend)
                self._as_written.setdefault((maybe_address(host) or host, port), []).append(backend)
                if not port:
                    self.untraced.add(backend)
        self.ports = {port for _, port in self._as_written if port}
        self._names = [(host, port) for host, port in self._as_written if port and not maybe_address(host)][:MOST_NAMES]
        self.only_subject = next(iter(self.by_subject)) if len(self.by_subject) == 1 else ""

    async def look_up_names(self) -> None:
        async def look_up(name: str, port: int) -> None:
            ends = [(name, 0)]  # As a failed lookup names it.
            with suppress(Transient):
                ends += [(address, port) for address in await resolve(name, LOOKUP_SECONDS)]
            for end in ends:
                found.setdefault(end, []).extend(self._as_written[name, port])

        found: dict[tuple[str, int], list[str]] = {}
        await asyncio.gather(*(look_up(*each) for each in self._names))
        self._as_resolved = found

    def at(self, host: str, port: int, among: Set[str] | None = None) -> list[str]:
        """Return the backends there, one for each set of sites: two paths of one site must not count a visit twice."""
        backends = (*self._as_written.get((host, port), ()), *self._as_resolved.get((host, port), ()))
        wanted = (each for each in reversed(backends) if among is None or each in among)
        return list({frozenset(self.subjects[each]): each for each in wanted}.values())
