"""One line for each event, on stderr, with no secret in it.

`logging` would add 6 ms before tailscaled's launch and 1 MiB, and the queue and the hiding would still be ours.
"""

import os
import re
import threading
import time
from collections.abc import Set
from queue import SimpleQueue

LEVELS = ("debug", "info", "warning", "error")
MOST_QUEUED_LINES = 2000
MOST_NAMED = 5
_SHORTEST_SECRET = 6  # Hiding "a" would garble every line, and show where the secret is.
# Tailscale's and Headscale's keys, and JSON web tokens. Headscale's login URL is for people to see.
_TOKENS = r"tskey-[\w-]+|hskey-(?!authreq-)[\w-]+|\beyJ[\w-]+\.[\w-]+\.[\w-]*"
_URL_PASSWORD = r'(://[^\s/:@"]*):[^\s/"]*@'

_threshold = LEVELS.index("info")
_as_json = False
_secrets: frozenset[str] = frozenset()
_queue: "SimpleQueue[bytes | threading.Event]" = SimpleQueue()
_dropped = 0


def start(level: str, form: str) -> None:
    """Start the thread that writes the log. A write blocks for as long as nobody reads the log."""
    global _threshold, _as_json
    _threshold = LEVELS.index(level or "info")
    _as_json = form == "json"
    threading.Thread(target=_write_queued, name="log", daemon=True).start()


def flush(timeout_seconds: float) -> bool:
    """Wait until the queued lines are written, and return whether that happened in time."""
    written = threading.Event()
    _queue.put(written)
    return written.wait(timeout_seconds)


def _write_queued() -> None:
    while True:
        item = _queue.get()
        if isinstance(item, threading.Event):
            item.set()
            continue
        try:
            os.write(2, item)  # One write, so that tailscaled's lines cannot split it.
        except OSError:  # A closed log must not take the proxy down.
            continue


def hide(secret: str) -> None:
    """Keep this text out of every later line, in case another program's error repeats it."""
    global _secrets  # Replaced and never changed, since other threads read it.
    _secrets |= {part for part in (secret, secret.partition("?")[0]) if len(part) >= _SHORTEST_SECRET}


def without_passwords(text: str) -> str:
    """Return the text with the password of each URL in it hidden."""
    return re.sub(_URL_PASSWORD, r"\1:<hidden>@", text) if "@" in text else text


def clean(text: str) -> str:
    """Return the text as one printable line with no secret."""
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "<hidden>")
    if "skey-" in text or "eyJ" in text:
        text = re.sub(_TOKENS, "<hidden>", text)
    text = without_passwords(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def debug(text: str) -> None:
    _write("debug", text)


def info(text: str) -> None:
    _write("info", text)


def warning(text: str) -> None:
    _write("warning", text)


def notice(text: str) -> None:
    _write("warning", text, label="notice")


def error(text: str) -> None:
    _write("error", text)


def change(now: str, no_longer: str, before: Set[str], after: Set[str]) -> None:
    """Log what has joined a list and what has left it. The whole list may have thousands of items."""
    for words, items in ((now, after - before), (no_longer, before - after)):
        if items:
            info(f"{words} {some_of(items)}")


def some_of(items: Set[str]) -> str:
    more = len(items) - MOST_NAMED
    return ", ".join(sorted(items)[:MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def traceback(exception: BaseException) -> None:
    import traceback

    for line in "".join(traceback.format_exception(exception)).splitlines():
        error(line)


def relay(text: str) -> None:
    """Log a line from the CLI or tailscaled at any log level, since it may be the login URL."""
    _write("info", text.expandtabs(), always=True)


def _write(level: str, text: str, *, always: bool = False, label: str = "") -> None:
    global _dropped
    if LEVELS.index(level) < _threshold and not always:
        return
    if _queue.qsize() >= MOST_QUEUED_LINES and level != "error":
        _dropped += 1
        return
    if _dropped:
        _queue.put(_line("warning", f"{_dropped} lines were lost, since nothing was reading this log."))
        _dropped = 0
    _queue.put(_line(label or level, text))


def _line(level: str, text: str) -> bytes:
    if _as_json:
        import json

        fields = {"time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), "level": level, "msg": clean(text)}
        return f"{json.dumps(fields)}\n".encode()
    label = "" if level == "info" else f"{level}: "
    return f"boot: {time.strftime('%Y/%m/%d %H:%M:%S')} {label}{clean(text)}\n".encode()
