"""Whether the backends of a serve config take connections."""

import asyncio
import errno
import os
import socket
import struct
import time
from collections.abc import Callable, Collection, Mapping, Set
from contextlib import suppress
from functools import partial

from containerboot.base import sysctls
from containerboot.base.addresses import Address
from containerboot.base.errors import Transient, shortage
from containerboot.base.facts import Fact
from containerboot.base.resolver import resolve
from containerboot.base.sockets import attach_filter, mark_as_daemons, socket_family
from containerboot.serve.backend_address import parse_backend

AT_ONCE = 32
CONNECT_SECONDS = 1.5
NO_ANSWER = f"no answer in {CONNECT_SECONDS:g} s"
CACHE_SECONDS = 10
RECHECK_SECONDS = 36  # For those that are down, so that their notices end.
SECOND_LOOK_SECONDS = 5  # A backend that only restarts must cause no Event.
_SO_MEMINFO = 55
# In classic BPF: load the flags of the TCP header; if SYN is set, drop the packet; otherwise keep it.
_NO_SYN = ((0x30, 0, 0, 13), (0x45, 0, 1, 0x02), (0x06, 0, 0, 0), (0x06, 0, 0, 0xFFFF))


class Prober:
    def __init__(self, backends: Callable[[], Set[str]], results: Fact[Mapping[str, str]], *, as_daemon: bool) -> None:
        """`results` gets why each backend is down, or nothing for one that is up."""
        self._backends = backends
        self._results = results
        self._as_daemon = as_daemon
        self._round: asyncio.Task[None] | None = None
        self._recheck: asyncio.TimerHandle | None = None
        self._fresh_until = 0.0

    async def ask(self) -> None:
        """Probe all backends, unless that was just done. If this is cancelled, the round runs on for others."""
        backends = self._backends()
        if self._round is None and (time.monotonic() > self._fresh_until or backends - self._results.value.keys()):
            self._fresh_until = time.monotonic() + CACHE_SECONDS
            self._round = asyncio.create_task(self._run(backends))
        if self._round:
            await asyncio.shield(self._round)

    async def look_at(self, backends: Collection[str]) -> None:
        """Probe these backends with nobody asking. One that was up counts as down only at a second look."""
        found = await probe(backends, as_daemon=self._as_daemon)
        doubtful = {each for each, why in found.items() if why and not self._results.value.get(each)}
        self._record({each: found[each] for each in found.keys() - doubtful})
        if doubtful:
            await asyncio.sleep(SECOND_LOOK_SECONDS)
            self._record(await probe(doubtful, as_daemon=self._as_daemon))

    def _look_at_the_dead(self) -> None:
        self._recheck = None
        dead = [backend for backend in self._backends() if self._results.value.get(backend)]
        self._round = self._round or asyncio.create_task(self._run(dead))

    async def _run(self, backends: Collection[str]) -> None:
        try:
            found = await probe(backends, as_daemon=self._as_daemon)
        finally:
            self._round = None
        self._record(found)

    def _record(self, found: Mapping[str, str]) -> None:
        known = {**self._results.value, **found}
        self._results.set({backend: known[backend] for backend in self._backends() & known.keys()})
        if any(self._results.value.values()) and not self._recheck:
            self._recheck = asyncio.get_running_loop().call_later(RECHECK_SECONDS, self._look_at_the_dead)


async def probe(backends: Collection[str], *, as_daemon: bool = False, at_once: int = AT_ONCE) -> dict[str, str]:
    """Return why each backend is down, or nothing for one that is up. One that cannot be judged is left out.

    No handshake is finished, so a backend's program sees no connection: a database would count that against us.
    In kernel mode tailscaled reaches backends around its tunnel, and with `as_daemon` so does the probe.
    """
    found = {}
    waiting = iter(backends)

    async def take_turns() -> None:
        for backend in waiting:
            try:
                await _try_backend(backend, as_daemon=as_daemon)
                found[backend] = ""
            except TimeoutError:
                found[backend] = NO_ANSWER
            except _WouldBeSeen:
                continue
            except OSError as error:
                if not (shortage(error) or _lacks_ports(error)):  # That would say nothing of the backend.
                    found[backend] = os.strerror(error.errno) if error.errno else str(error)
            except (Transient, ValueError) as error:
                found[backend] = str(error)

    await asyncio.gather(*(take_turns() for _ in range(min(at_once, len(backends)))))
    return found


class _WouldBeSeen(Exception):
    """A handshake may get finished here, and the backend is no web server, which would not mind."""


def _lacks_ports(error: OSError) -> bool:
    """The same error comes where this network has no address of the backend's family."""
    return error.errno == errno.EADDRNOTAVAIL and sysctls.may_lack_ports()


async def _try_backend(backend: str, *, as_daemon: bool) -> None:
    scheme, host, port, _ = parse_backend(backend)
    if not port:
        return _try_unix_socket(host)
    attempt = partial(_try_port, as_daemon=as_daemon, may_be_seen=scheme != "tcp")
    *others, last = sorted(await resolve(host, CONNECT_SECONDS))
    for address in others:
        with suppress(OSError):  # Many servers listen in only one of a name's families.
            return await attempt(address, port, CONNECT_SECONDS / 2 / len(others))
    return await attempt(last, port, CONNECT_SECONDS)


def _try_unix_socket(path: str) -> None:
    """A socket of the wrong type is refused for that reason only if a server is there."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
        if (code := connection.connect_ex(path)) not in (0, errno.EPROTOTYPE):
            raise OSError(code, os.strerror(code))


async def _try_port(address: Address, port: int, seconds: float, *, as_daemon: bool, may_be_seen: bool) -> None:
    """Return once the backend has answered our SYN. Our socket drops that answer, and counts it."""
    with socket.socket(socket_family(address)) as connection:
        connection.setblocking(False)
        if as_daemon:
            mark_as_daemons(connection)
        if not _drop_answers(connection):
            if not may_be_seen:
                raise _WouldBeSeen
            # The kernel then puts the handshake's last packet off for 200 ms, and our reset nearly always comes first.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return await asyncio.wait_for(asyncio.get_running_loop().sock_connect(connection, (address, port)), seconds)
        deadline = time.monotonic() + seconds
        delay_seconds = 0.001
        code = connection.connect_ex((address, port))
        while code in (0, errno.EINPROGRESS):
            if _dropped(connection):
                return None
            if time.monotonic() > deadline:
                raise TimeoutError
            await asyncio.sleep(delay_seconds)
            delay_seconds = min(delay_seconds * 2, 0.25)
            code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        raise OSError(code, os.strerror(code))


def _drop_answers(connection: socket.socket) -> bool:
    """Have the kernel drop each SYN for this socket, and return whether it does and can say so.

    It can say so from Linux 4.12. The newest kernels let only NET_ADMIN put a filter on a TCP socket.
    """
    try:
        _dropped(connection)
        attach_filter(connection, _NO_SYN)
    except OSError as error:
        if shortage(error):
            raise
        return False
    return True


def _dropped(connection: socket.socket) -> bool:
    return any(connection.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, 36)[32:])
