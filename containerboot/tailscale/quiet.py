"""CONTAINERBOOT_DAEMON_LOG=quiet: tailscaled's lines are read as they come, and only its last ones are kept."""

import os
import threading
from collections import deque

from containerboot.base import log

KEPT_LINES, LONGEST_LINE_BYTES = 40, 2048
_LOGIN_URL = b"AuthURL is "
_END_SECONDS = 0.2


class QuietLog:
    def __init__(self) -> None:
        """Give tailscaled `pipe`, and then close that."""
        reader, self.pipe = os.pipe()
        self._lines: deque[bytes] = deque(maxlen=KEPT_LINES)
        self._is_crashing = False
        self._thread = threading.Thread(target=self._read, args=(reader,), name="tailscaled's log", daemon=True)
        self._thread.start()

    def _read(self, reader: int) -> None:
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


def _show(line: bytes) -> None:
    log.relay(f"tailscaled: {line.decode(errors='replace').rstrip()}")
