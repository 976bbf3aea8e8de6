"""JSON as people save it: any Unicode encoding, comments, trailing commas, keys in any case.

We blank the extras and leave the parsing to msgspec. On a file of 1,000 services, json5 takes 100 times as long.
"""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from containerboot.base import limits
from containerboot.base.errors import Refused, shown

# It runs on text whose escapes are masked: a pattern for those takes 100 bytes of memory for each. An unclosed string
# or comment runs to the end, so that no input is quadratic. Python 3.11.2 gets possessive quantifiers wrong.
_TOKEN = rb"""(?xs) \s* (?:
    (?P<comment> //[^\n]* | /\*.*?\*/ ) | (?P<comma> , ) | (?P<open> [\[{] ) | (?P<close> [\]}] )
    | "[^"]*"? | /\*.* | [^\s",\[\]{}][^\s",\[\]{}/]* | \Z
)"""
_TOO_DEEP = f"it nests deeper than {limits.NESTING_LEVELS} levels"


def parse_document(raw: bytes) -> Any:
    """Return the JSON value in `raw`, or None if it holds only white space and comments."""
    try:
        value = _parse(raw)
    except RecursionError:
        raise Refused(_TOO_DEEP) from None
    _check_nesting(value)
    return value


def _parse(raw: bytes) -> Any:
    # A value of 3 bytes can take 200 in memory, and decoding lets no other thread run. So values are counted first.
    if sum(map(raw.count, (b",", b"{", b"["))) <= limits.FILE_VALUES:
        try:
            return msgspec.json.decode(raw)
        except (msgspec.DecodeError, UnicodeDecodeError):
            pass  # It may be one of the relaxed forms.
    text = _as_utf8(raw)
    plain = _without_extras(text)
    if not plain or plain.isspace():
        return None
    try:
        return msgspec.json.decode(plain)
    except msgspec.DecodeError as error:
        found = re.fullmatch(r"JSON is malformed: (.*) \(byte (\d+)\)", str(error))
        cause = found[1] if found else "it ends too early" if "truncated" in str(error) else str(error)
        before = text[: int(found[2]) if found else len(plain.rstrip())]
        line = before.count(b"\n") + 1
        column = len(before.rpartition(b"\n")[2].decode(errors="ignore")) + 1
        raise Refused(f"it is not valid JSON at line {line}, column {column}: {cause}") from None


def _as_utf8(raw: bytes) -> bytes:
    import json

    try:
        return raw.decode(json.detect_encoding(raw)).encode()
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise Refused(f"line {line} is not UTF-8 text") from None


def _without_extras(text: bytes) -> bytearray:
    """Replace comments and trailing commas with blanks, which keeps the position of an error true."""
    plain = bytearray(text)
    values = 0
    last = "open"
    comma_at = 0
    for token in re.finditer(_TOKEN, text.replace(b"\\\\", b"__").replace(b'\\"', b"__")):
        kind = token.lastgroup or "value"
        if kind == "comment":
            start, end = token.span(kind)
            plain[start:end] = b" " * (end - start)
            continue
        if kind == "close" and comma_at:
            plain[comma_at] = ord(" ")
        comma_at = token.start(kind) if kind == "comma" and last in ("value", "close") else 0
        last = kind
        values += kind in ("comma", "open")
        if values > limits.FILE_VALUES:
            raise Refused(f"it holds more than the limit of {limits.FILE_VALUES:,} values")
    return plain


def _check_nesting(value: Any) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limits.NESTING_LEVELS):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return
    raise Refused(_TOO_DEEP)


def as_object(value: Any, what: str) -> dict[str, Any]:
    """Return a JSON object, or refuse any other value. null counts as empty, since Go writes an empty map so."""
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise Refused(f"{what} must be a JSON object, not {type_name(value)}")
    return value


def type_name(value: Any) -> str:
    names = {dict: "an object", list: "a list", str: "text", bool: "true or false", type(None): "null"}
    return names.get(type(value), "a number")


class Fields:
    """The field names of one kind of object. Like Go, we match them in any case."""

    def __init__(self, names: Iterable[str]) -> None:
        self._spelling = {name.lower(): name for name in names}
        self.names = frozenset(self._spelling.values())

    def respell(self, value: Any, what: str) -> dict[str, Any]:
        """Return the object with known names in their usual case, and other names as they are."""
        given = as_object(value, what)
        if self.names.issuperset(given):
            return given
        fields: dict[str, Any] = {}
        for key, item in given.items():
            name = self._spelling.get(key.lower(), key)
            if name in fields:
                raise Refused(f"{what} has {shown(name)} twice, in different case")
            fields[name] = item
        return fields
