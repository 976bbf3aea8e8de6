"""The result of one of `doctor`'s tests."""

from msgspec import Struct

OK, WARN, FAIL = "ok", "warn", "fail"


class Finding(Struct):
    test: str
    result: str
    detail: str  # For a warning or a failure: the cause, then the fix.
