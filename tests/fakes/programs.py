"""A directory for PATH, whose programs are functions in the test's process."""

import marshal
import select
import sys
from pathlib import Path

from tests.fakes.serving import Listener, listen_unix


class Failed(Exception):
    """Ends a program with this message."""

    def __init__(self, message, status=1):
        super().__init__(message)
        self.status = status


class Call:
    """One run of a program: a real process, stub.py, that does what is asked of it here."""

    def __init__(self, connection):
        self._connection = connection
        self._incoming = connection.makefile("rb")
        self.pid, (path, *self.arguments), self.env = marshal.load(self._incoming)
        self.name = Path(path).name

    def _order(self, *order):
        self._connection.sendall(marshal.dumps(order))

    def print(self, text):
        self._order(1, f"{text}\n")

    def complain(self, text):
        self._order(2, f"{text}\n")

    def exit(self, status):
        self._order("exit", status)

    def stdin(self):
        self._order("read", None)
        return marshal.load(self._incoming)

    def await_sigterm(self):
        """Raises EOFError if the process ends first."""
        marshal.load(self._incoming)

    @property
    def has_ended(self):
        try:
            poll = select.poll()
            poll.register(self._connection, select.POLLRDHUP)
            return bool(poll.poll(0))
        except ValueError:
            return True

    def read_file(self, path):
        return Path(path.replace("/proc/self/", f"/proc/{self.pid}/")).read_text()

    def close(self):
        self._incoming.close()


class Programs:
    def __init__(self, directory, faults):
        self.directory = directory
        self.calls = []  # Each command line so far.
        self._functions = {}
        directory.mkdir()
        self._listener = Listener(listen_unix(directory / ".calls"), self._run, faults)

    def add(self, name, function):
        """`function` takes a Call. The program exits 0 when it returns."""
        self._functions[name] = function
        (self.directory / name).write_text(f"#!{sys.executable} -IS\n{Path(__file__).with_name('stub.py').read_text()}")
        (self.directory / name).chmod(0o755)

    def remove(self, name):
        (self.directory / name).unlink()

    def ran(self, *words):
        """The command lines with these words in them."""
        return [argv for argv in self.calls if set(words) <= set(argv)]

    def _run(self, connection):
        call = Call(connection)
        self.calls.append([call.name, *call.arguments])
        try:
            self._functions[call.name](call)
            call.exit(0)
        except Failed as failure:
            call.complain(failure)
            call.exit(failure.status)
        finally:
            call.close()

    def close(self):
        self._listener.close()
