"""Values of environment variables, as people type them. A parser's ValueError completes "NAME=value ..."."""

import re

GO_BOOLEANS = {
    **dict.fromkeys(("1", "t", "T", "TRUE", "true", "True"), True),
    **dict.fromkeys(("0", "f", "F", "FALSE", "false", "False"), False),
}
BOOLEANS = {
    **dict.fromkeys(("1", "t", "true", "y", "yes", "on"), True),
    **dict.fromkeys(("0", "f", "false", "n", "no", "off"), False),
}
UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
LONGEST_SECONDS = 10 * 365 * 24 * 3600


class Hidden:
    """A key or token, which shows only when asked for by `.value`."""

    __slots__ = ("value",)

    def __init__(self, value: str) -> None:
        self.value = value

    def __repr__(self) -> str:
        return "<hidden>"


def unquote(raw: str) -> str:
    """Drop the padding and the outer quotes that env files and Compose lists leave in a value."""
    text = raw.strip()
    if len(text) >= 2 and text[0] in "\"'" and text[-1] == text[0] and text[0] not in text[1:-1]:
        return text[1:-1].strip()
    return text


def parse_boolean(text: str) -> bool:
    try:
        return BOOLEANS[text.lower()]
    except KeyError:
        raise ValueError("is neither true nor false. Write one of those") from None


def parse_duration(text: str) -> float:
    """Return the seconds in a Go duration such as `1m30s`."""
    if text == "0":
        return 0.0
    if text.isdigit():
        raise ValueError(f"has no unit. Write {text[:20]}s if you mean seconds")
    part = r"([0-9]{1,18}(?:\.[0-9]{0,18})?|\.[0-9]{1,18})(ns|us|\u00b5s|\u03bcs|ms|s|m|h)"
    if not re.fullmatch(rf"\+?(?:{part})+", text):
        raise ValueError("is not a duration. Write it like 90s or 1m30s")
    seconds = sum(float(number) * UNIT_SECONDS[unit] for number, unit in re.findall(part, text))
    return min(seconds, LONGEST_SECONDS)


def parse_seconds(text: str) -> float:
    """Parse a duration in a setting of our own, where a bare number means seconds."""
    return parse_duration(f"{text}s" if text[-1].isdigit() else text)


def parse_rules(text: str) -> tuple[str, ...]:
    """Split at white space. Quotes group words; a backslash is an ordinary character."""
    if '"' not in text and "'" not in text:
        return tuple(text.split())
    import shlex

    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    lexer.escape = ""
    try:
        return tuple(lexer)
    except ValueError:
        raise ValueError("has a quote that is never closed. Close it or remove it") from None


def parse_dns_name(text: str) -> str:
    labels = text.removesuffix(".").split(".")
    if len(text) > 254 or not all(re.fullmatch(r"[A-Za-z0-9_-]{1,63}", label) for label in labels):
        raise ValueError("is not a DNS name. Give the name alone, with no scheme, port or path")
    return text


def closest(word: str, known: list[str], cutoff: float) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(word, known, n=1, cutoff=cutoff)), None)
