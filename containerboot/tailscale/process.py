"""The tailscaled process, and what its CLI can say with no daemon running. None of it needs an event loop."""

import os
import re
import signal
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from containerboot.base import programs, sockets
from containerboot.base.errors import Fatal, Problem, Transient, shortage
from containerboot.base.files import MemoryFile

if TYPE_CHECKING:
    from containerboot.tailscale.daemon_log import DaemonLog


class DaemonEnded(Exception):
    """This life of tailscaled is over, and another should follow. The text completes "tailscaled ..."."""

    def __init__(self, how: str, *, is_repair: bool = False, was_killed: bool = False) -> None:
        """A repair is no fault of tailscaled's, so it does not count towards the limit on crashes."""
        super().__init__(how)
        self.is_repair, self.was_killed = is_repair, was_killed


class CleanExit(Exception):
    """The container should end with exit 0."""


class Daemon:
    def __init__(
        self, argv: list[str], environ: Mapping[str, str], config_copy: MemoryFile | None, output: "DaemonLog | None"
    ) -> None:
        self.config_copy, self.output = config_copy, output
        self.status: int | None = None
        # tailscaled exits when this pipe closes, so it cannot outlive us even if we are killed and are not PID 1.
        watched, self._lifeline = os.pipe()
        os.set_inheritable(watched, True)
        try:
            # A group of its own keeps Ctrl-C from reaching it before the drain.
            self.pid = os.posix_spawnp(
                argv[0],
                argv,
                {**environ, "TS_PARENT_DEATH_FD": str(watched)},
                file_actions=[(os.POSIX_SPAWN_DUP2, output.pipe, each) for each in (1, 2)] if output else (),
                setpgroup=0,
                setsigmask=(),
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
            )
        except OSError as error:
            os.close(self._lifeline)
            raise start_failure("tailscaled", error) from None
        finally:
            os.close(watched)
            if output:
                os.close(output.pipe)

    def wait(self) -> int:
        """Block until it ends. Negative for a signal."""
        self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.status

    def send(self, number: signal.Signals) -> None:
        if self.status is None:
            try:
                os.kill(self.pid, number)
            except ProcessLookupError:
                return

    def release(self) -> None:
        os.close(self._lifeline)
        if self.config_copy:
            self.config_copy.close()


def start_failure(program: str, error: OSError) -> Problem:
    if lack := shortage(error):
        return Transient(f"{program} cannot be started: {lack}")
    return Fatal(f"{program} cannot be started: {error.strerror}. Put a working one on PATH.")


def describe_exit(status: int) -> str:
    return (
        f"was killed by signal {-status} ({signal.strsignal(-status)})"
        if status < 0
        else f"exited with status {status}"
    )


def capability_version() -> int:
    try:
        found = re.search(r'"cap":\s*([0-9]{1,9})', programs.run(["tailscale", "version", "--json"]))
    except Transient as error:
        raise Fatal(f"Tailscale's version is unknown: {error}. Put a working tailscale on PATH.") from None
    if not found:
        raise Fatal("`tailscale version --json` names no capability version. Use a current Tailscale.")
    return int(found[1])


def await_first_answer(socket_path: str, patience_seconds: float) -> None:
    """Block until tailscaled has loaded its state. From then on it mostly waits for the network."""
    deadline = time.monotonic() + patience_seconds
    while not sockets.accepts_connections(socket_path) and time.monotonic() < deadline:
        time.sleep(0.005)
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(max(deadline - time.monotonic(), 0))
        connection.connect(socket_path)
        connection.sendall(b"GET /localapi/v0/status?peers=false HTTP/1.0\r\nHost: local-tailscaled.sock\r\n\r\n")
        connection.recv(1)
