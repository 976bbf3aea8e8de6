"""tailscaled's log, where it cannot go straight to ours: it is to be quiet, or would show a password."""

import os
import threading
from collections import deque
from contextlib import suppress

from containerboot.base import log

KEPT_LINES, LONGEST_LINE_BYTES = 40, 2048
_LONGEST_SHOWN_BYTES = 1024 * 1024
_LOGIN_URL = b"AuthURL is "
_END_SECONDS = 0.2


class DaemonLog:
    def __init__(self, *, is_quiet: bool) -> None:
        """Give tailscaled `pipe`, and then close that. Of a quiet log only the last lines are kept."""
        reader, self.pipe = os.pipe()
        self._lines: deque[bytes] = deque(maxlen=KEPT_LINES)
        self._is_crashing = False
        read = self._read_quietly if is_quiet else _pass_on
        self._thread = threading.Thread(target=read, args=(reader,), name="tailscaled's log", daemon=True)
        self._thread.start()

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

    def show_last(self) -> None:
        """This blocks a moment, for the last words of one that has just ended."""
        self._thread.join(_END_SECONDS)
        for _ in range(len(self._lines)):
            _show(self._lines.popleft())


def _pass_on(reader: int) -> None:
    with open(reader, "rb") as stream:
        while line := stream.readline(_LONGEST_SHOWN_BYTES):
            with suppress(OSError):  # A closed log must not take the proxy down.
                os.write(2, log.without_passwords(line.decode(errors="replace")).encode())


def _show(line: bytes) -> None:
    log.relay(f"tailscaled: {line.decode(errors='replace').rstrip()}")
