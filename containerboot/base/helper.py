"""A heavy library in a child process, which ends when it has no work. Unlike a thread, it can be killed.

The child is `python -m MODULE`, and that module calls `answer_calls`. Values cross by marshal, so they are plain.
"""

import marshal
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

from containerboot.base.errors import Fatal, Problem, Refused, Transient

_KINDS: dict[str, type[Problem]] = {kind.__name__: kind for kind in (Fatal, Refused, Transient)}


def python_argv(module: str) -> list[str]:
    return [sys.executable, "-I" if sys.flags.isolated else "-P", "-m", module]


class Helper:
    """Every method but `start` blocks. One thread at a time may use it."""

    def __init__(self, module: str, name: str, call_seconds: float) -> None:
        self._module, self._name, self._call_seconds = module, name, call_seconds
        self._child: tuple[int, socket.socket] | None = None

    def start(self) -> None:
        """Have it load now. If it cannot be started, the next call says why."""
        try:
            self._connection()
        except OSError:
            return

    def call(self, function: str, *arguments: object) -> Any:
        try:
            connection = self._connection()
            _send(connection, (function, arguments))
            failure, result = _receive(connection)
        except (OSError, EOFError) as error:
            self.stop()  # So that a call that was given up cannot land after a later one.
            how = (
                f"gave no answer in {self._call_seconds:g} s" if isinstance(error, TimeoutError) else f"failed: {error}"
            )
            raise Transient(f"the process that runs {self._name} {how}") from None
        if failure:
            raise _KINDS[failure](result)
        return result

    def stop(self) -> None:
        if self._child:
            (pid, connection), self._child = self._child, None
            connection.close()
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    def _connection(self) -> socket.socket:
        if self._child and os.waitid(os.P_PID, self._child[0], os.WEXITED | os.WNOHANG | os.WNOWAIT):
            self.stop()
        if self._child is None:
            ours, theirs = socket.socketpair()
            with theirs:
                argv, as_input = python_argv(self._module), [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)]
                # A group of its own keeps Ctrl-C from it: shutdown still has calls to make.
                pid = os.posix_spawn(argv[0], argv, os.environ, file_actions=as_input, setpgroup=0, setsigmask=())
            ours.settimeout(self._call_seconds)
            self._child = pid, ours
        return self._child[1]


def answer_calls(*functions: Callable[..., object]) -> None:
    """The child's side. It returns when the parent has gone."""
    by_name = {function.__name__: function for function in functions}
    with socket.socket(fileno=0) as connection:
        try:
            while True:
                name, arguments = _receive(connection)
                try:
                    answer = "", by_name[name](*arguments)
                except Problem as error:
                    answer = type(error).__name__, str(error)
                _send(connection, answer)
        except (EOFError, ConnectionError):
            return


def _send(connection: socket.socket, value: Any) -> None:
    data = marshal.dumps(value)
    connection.sendall(len(data).to_bytes(8) + data)


def _receive(connection: socket.socket) -> Any:
    with connection.makefile("rb") as stream:  # Calls and answers alternate, so nothing is read ahead.
        size = int.from_bytes(stream.read(8))
        if not size:
            raise EOFError("it ended")
        return marshal.loads(stream.read(size))
