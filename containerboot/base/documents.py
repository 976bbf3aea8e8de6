"""JSON as people save it: any Unicode encoding, comments, trailing commas, keys in any case."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from containerboot.base import limits
from containerboot.base.errors import Refused, shown

# An unclosed string or comment runs to the end, so that no input makes these patterns quadratic. What a pattern's
# group matches is kept. They have no possessive quantifier, which the image's Python 3.11.2 gets wrong.
_STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"?'
_COMMENT = rf"//[^\n]*|/\*.*?\*/|({_STRING}|/\*.*)"
_TRAILING_COMMA = rf"({_STRING}|[\[{{,]\s*,)|,(?=\s*[\]}}])"
_TOO_DEEP = f"it nests deeper than {limits.NESTING_LEVELS} levels"


def parse_document(raw: bytes) -> Any:
    """The value in `raw`; None if it holds only white space and comments."""
    try:
        try:
            value = msgspec.json.decode(raw)
        except (msgspec.DecodeError, UnicodeDecodeError):
            value = _parse_relaxed(raw)
    except RecursionError:
        raise Refused(_TOO_DEEP) from None
    _check_nesting(value)
    return value


def _parse_relaxed(raw: bytes) -> Any:
    import json

    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise Refused(f"line {line} is not UTF-8 text") from None
    for pattern in (_COMMENT, _TRAILING_COMMA):
        # Blanks take their place, which keeps the lines and columns of errors true.
        text = re.sub(pattern, lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text, flags=re.DOTALL)
    if not text.strip():
        return None
    plain = text.encode()
    try:
        return msgspec.json.decode(plain)
    except msgspec.DecodeError as error:
        found = re.fullmatch(r"JSON is malformed: (.*) \(byte (\d+)\)", str(error))
        cause = found[1] if found else "it ends too early" if "truncated" in str(error) else str(error)
        before = (plain[: int(found[2])] if found else plain.rstrip()).decode(errors="ignore")
        line, column = before.count("\n") + 1, len(before) - before.rfind("\n")
        raise Refused(f"it is not valid JSON at line {line}, column {column}: {cause}") from None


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
    """Go writes an empty map as null."""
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
        """The object with known names in their usual case, and others as they are."""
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
