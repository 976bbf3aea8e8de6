"""One line for each event, on stderr, with no secret in it.

`logging` would do, but importing it would delay tailscaled's launch by more than the rest of our start-up.
"""

import os
import re
import time
from collections.abc import Mapping

from containerboot.settings.environment import Environment
from containerboot.settings.model import LOG_FORMATS, LOG_LEVELS

_SHORTEST_SECRET = 6  # Hiding "a" would garble every line, and show where the secret is.

_threshold = LOG_LEVELS.index("info")
_as_json = False
_secrets: set[str] = set()


def configure(environ: Mapping[str, str]) -> None:
    global _threshold, _as_json
    env = Environment(environ)
    _threshold = LOG_LEVELS.index(env.choice("CONTAINERBOOT_LOG_LEVEL", LOG_LEVELS) or "info")
    _as_json = env.choice("CONTAINERBOOT_LOG_FORMAT", LOG_FORMATS) == "json"


def hide(secret: str) -> None:
    """Keep this text out of every later line, in case another program's error repeats it."""
    _secrets.update(part for part in (secret, secret.partition("?")[0]) if len(part) >= _SHORTEST_SECRET)


def clean(text: str) -> str:
    """One printable line with no secret."""
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "<hidden>")
    if "tskey-" in text:
        text = re.sub(r"tskey-[\w-]+", "<hidden>", text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def debug(text: str) -> None:
    _write("debug", text)


def info(text: str) -> None:
    _write("info", text)


def warning(text: str) -> None:
    _write("warning", text)


def error(text: str) -> None:
    _write("error", text)


def traceback(exception: BaseException) -> None:
    import traceback

    for line in "".join(traceback.format_exception(exception)).splitlines():
        error(line)


def relay(text: str) -> None:
    """A line from the CLI. No level hides it, since it may be the login URL."""
    _write("info", text.expandtabs(), always=True)


def _write(level: str, text: str, *, always: bool = False) -> None:
    if LOG_LEVELS.index(level) < _threshold and not always:
        return
    if _as_json:
        import json

        line = json.dumps(
            {"time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), "level": level, "msg": clean(text)}
        )
    else:
        label = "" if level == "info" else f"{level}: "
        line = f"boot: {time.strftime('%Y/%m/%d %H:%M:%S')} {label}{clean(text)}"
    try:
        os.write(2, f"{line}\n".encode())  # One write, so that tailscaled's lines cannot split it.
    except OSError:  # A closed log must not take the proxy down.
        return
