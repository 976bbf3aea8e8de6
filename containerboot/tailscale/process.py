"""The tailscaled process, and what its CLI can say with no daemon running. None of it needs an event loop."""

import os
import re
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from containerboot.base import log, programs, sockets
from containerboot.base.errors import Fatal, Problem, Transient, shortage
from containerboot.base.files import MemoryFile

KEPT_LINES = 40
LONGEST_LINE_BYTES = 2048
_LONGEST_SHOWN_BYTES = 1024 * 1024
_LOGIN_URL = b"AuthURL is "


class DaemonEnded(Exception):
    """This tailscaled is of no more use, and another should be started. The text completes "tailscaled ..."."""

    def __init__(self, how: str, *, is_repair: bool = False, was_killed: bool = False) -> None:
        """A repair is no fault of tailscaled's, so it does not count towards the limit on crashes."""
        super().__init__(how)
        self.is_repair = is_repair
        self.was_killed = was_killed


class CleanExit(Exception):
    """The container should end with exit 0."""


class Daemon:
    def __init__(
        self, argv: list[str], environ: Mapping[str, str], config_copy: MemoryFile | None, output: "DaemonLog | None"
    ) -> None:
        self.config_copy = config_copy
        self.output = output
        self.status: int | None = None
        self.runtime = ""  # The variables that we have chosen for its Go runtime.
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
        """Block until tailscaled ends, and return its status, which is negative for a signal."""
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


def ask_capability_version() -> Callable[[], int]:
    """Start the CLI, and return the function that waits for its answer."""
    with _naming_unknown_version():
        finish = programs.start(["tailscale", "version", "--json"])

    def answer() -> int:
        with _naming_unknown_version():
            found = re.search(r'"cap":\s*([0-9]{1,9})', finish())
        if not found:
            raise Fatal("`tailscale version --json` names no capability version. Use a current Tailscale.")
        return int(found[1])

    return answer


@contextmanager
def _naming_unknown_version() -> Iterator[None]:
    try:
        yield
    except Transient as error:
        raise Fatal(f"Tailscale's version is unknown: {error}. Put a working tailscale on PATH.") from None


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


class DaemonLog:
    def __init__(self, *, is_quiet: bool) -> None:
        """Give tailscaled `pipe`, and then close that. Of a quiet log only the last lines are kept."""
        reader, self.pipe = os.pipe()
        self._lines: deque[bytes] = deque(maxlen=KEPT_LINES)
        self._is_crashing = False
        read = self._read_quietly if is_quiet else _pass_on
        self._thread = threading.Thread(target=read, args=(reader,), name="tailscaled's log", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            os.close(reader)
            os.close(self.pipe)
            raise

    def _read_quietly(self, reader: int) -> None:
        with open(reader, "rb") as stream:
            while line := stream.readline(LONGEST_LINE_BYTES):
                if _LOGIN_URL in line:
                    _show(line)
                elif not self._is_crashing or len(self._lines) < KEPT_LINES:
                    self._keep(line)

    def _keep(self, line: bytes) -> None:
        # Go gives the cause first, and then hundreds of lines of stacks, or the list of its flags.
        if line.startswith((b"panic: ", b"fatal error: ", b"Usage of ")) and not self._is_crashing:
            self._is_crashing = True
            self._lines = deque(list(self._lines)[-KEPT_LINES // 2 :], maxlen=KEPT_LINES)
        self._lines.append(line)

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def show_last(self) -> None:
        """Log the lines that were kept."""
        for _ in range(len(self._lines)):
            _show(self._lines.popleft())


def _pass_on(reader: int) -> None:
    with open(reader, "rb") as stream:
        while line := stream.readline(_LONGEST_SHOWN_BYTES):
            with suppress(OSError):  # A closed log must not take the proxy down.
                os.write(2, log.without_passwords(line.decode(errors="replace")).encode())


def _show(line: bytes) -> None:
    log.relay(f"tailscaled: {line.decode(errors='replace').rstrip()}")
