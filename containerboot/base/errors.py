"""The kinds of failure, by what to do about them. Each message gives the cause and, if there is one, the fix."""


class Problem(Exception):
    """A failure that we expect and can explain, so it needs no traceback."""


class Transient(Problem):
    """The same request may work later."""


class Refused(Problem):
    """This input will never work. Keep the last good state and await another."""


class Fatal(Problem):
    """Stop with exit 1. Each argument is one reason."""

    def __str__(self) -> str:
        return "\n".join(self.args)


def shown(value: object, limit: int = 120) -> str:
    """A user's value as it goes into a message: quoted, on one line and of bounded length."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."
