"""The kinds of failure, by what to do about them. Each message gives the cause and, if there is one, the fix."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager


class Problem(Exception):
    """A failure that we expect and can explain, so it needs no traceback."""


class Transient(Problem):
    """The same request may work later."""


class Shortage(Transient):
    """Processes, descriptors or memory have run out. That says nothing of what was tried, and is no reason to exit."""


class Refused(Problem):
    """This input does not work as things are. Keep the last good state, and await a change."""


class Fatal(Problem):
    """Stop with exit 1. Each argument is one reason."""

    def __str__(self) -> str:
        return "\n".join(self.args)


def shown(value: object, limit: int = 120) -> str:
    """Return a user's value as it goes into a message: quoted, on one line and of bounded length."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def shortage(error: BaseException) -> str:
    """Return which resource has run out, with the fix, or nothing for any other error."""
    number = error.errno if isinstance(error, OSError) else None
    if number in (errno.EMFILE, errno.ENFILE):
        return "no file descriptor is left. Raise the limit on open files (nofile)"
    if number == errno.ENOMEM or isinstance(error, MemoryError):
        return "no memory is left. Raise the container's memory limit"
    if number == errno.EAGAIN or (isinstance(error, RuntimeError) and "new thread" in str(error)):
        return "no process or thread can be started. Raise the container's limit on processes (pids)"
    return ""


def raise_if_shortage(error: BaseException) -> None:
    if lack := shortage(error):
        raise Shortage(lack) from None


@contextmanager
def naming_shortages() -> Iterator[None]:
    """Turn any error that comes from a shortage into a Shortage."""
    try:
        yield
    except (OSError, RuntimeError, MemoryError) as error:
        raise_if_shortage(error)
        raise
