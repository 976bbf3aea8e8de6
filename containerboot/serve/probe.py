"""Whether the backends of a serve config take connections."""

import asyncio
import os
import socket
import struct
import time
from collections.abc import Callable, Collection, Mapping, Set
from urllib.parse import urlsplit

from containerboot.base.errors import Transient, shortage
from containerboot.base.facts import Fact
from containerboot.base.resolver import resolve
from containerboot.base.sockets import mark_as_daemons, socket_family

AT_ONCE = 32
CONNECT_SECONDS = 1.5
CACHE_SECONDS = 10
RECHECK_SECONDS = 60  # For those that are down, so that their notices end.


class Prober:
    def __init__(self, backends: Callable[[], Set[str]], results: Fact[Mapping[str, str]], *, as_daemon: bool) -> None:
        """`results` gets why each backend is down, or nothing for one that is up."""
        self._backends, self._results, self._as_daemon = backends, results, as_daemon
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
        """Probe only these backends, however recently they were probed."""
        self._round = self._round or asyncio.create_task(self._run(backends))
        await asyncio.shield(self._round)

    def _look_at_the_dead(self) -> None:
        dead = [backend for backend in self._backends() if self._results.value.get(backend)]
        self._round = self._round or asyncio.create_task(self._run(dead))

    async def _run(self, backends: Collection[str]) -> None:
        if self._recheck:
            self._recheck.cancel()
        try:
            found = await probe(backends, as_daemon=self._as_daemon)
        finally:
            self._round = None
        known = {**self._results.value, **found}
        self._results.set({backend: known[backend] for backend in self._backends() & known.keys()})
        if any(self._results.value.values()):
            self._recheck = asyncio.get_running_loop().call_later(RECHECK_SECONDS, self._look_at_the_dead)


async def probe(backends: Collection[str], *, as_daemon: bool = False, is_unseen: bool = False) -> dict[str, str]:
    """Return why each backend is down, or nothing for one that is up.

    In kernel mode tailscaled reaches backends around its tunnel, and with `as_daemon` so does the probe.
    With `is_unseen` the handshake is never completed, so the backend's program gets no empty connection.
    """
    found, waiting = {}, iter(backends)

    def prepare(connection: socket.socket) -> None:
        if as_daemon:
            mark_as_daemons(connection)
        if is_unseen:  # The handshake's last ACK is held back, and closing sends a reset in its place.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    async def take_turns() -> None:
        for backend in waiting:
            try:
                async with asyncio.timeout(CONNECT_SECONDS):
                    await _connect(backend, prepare)
                found[backend] = ""
            except TimeoutError:
                found[backend] = f"no answer in {CONNECT_SECONDS:g} s"
            except OSError as error:
                if not shortage(error):  # That would say nothing of the backend.
                    found[backend] = os.strerror(error.errno) if error.errno else str(error)
            except (Transient, ValueError) as error:
                found[backend] = str(error)

    await asyncio.gather(*(take_turns() for _ in range(min(AT_ONCE, len(backends)))))
    return found


async def _connect(backend: str, prepare: Callable[[socket.socket], None]) -> None:
    """Connect to a backend in any form that tailscaled takes: a port, a host and port, a URL or a Unix socket."""
    if (path := backend.removeprefix("tcp://")).startswith("unix:"):
        return await _open(socket.AF_UNIX, path.removeprefix("unix:"), lambda _: None)
    url = f"http://127.0.0.1:{backend}" if backend.isdigit() else backend if "://" in backend else f"http://{backend}"
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme.startswith("https") else 80)
    *others, last = sorted(await resolve(parts.hostname or "127.0.0.1", CONNECT_SECONDS))
    for address in others:
        try:
            return await asyncio.wait_for(_open(socket_family(address), (address, port), prepare), CONNECT_SECONDS / 2)
        except OSError:  # Many servers listen in only one of a name's families.
            continue
    return await _open(socket_family(last), (last, port), prepare)


async def _open(
    family: socket.AddressFamily, address: str | tuple[str, int], prepare: Callable[[socket.socket], None]
) -> None:
    with socket.socket(family) as connection:
        connection.setblocking(False)
        prepare(connection)
        await asyncio.get_running_loop().sock_connect(connection, address)
