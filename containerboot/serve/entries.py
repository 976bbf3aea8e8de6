"""A serve config as a list of entries, which is the form of the record of what the settings have set."""

from collections.abc import Iterator
from typing import Any

from containerboot.serve.model import ServeConfig

# A port, a handler or a Funnel switch: the keys that lead to it, and its value. None stands for any value.
Entry = tuple[tuple[str, ...], Any]
EVERYTHING: list[Entry] = [((part,), None) for part in ("TCP", "Web", "Services", "AllowFunnel", "Foreground")]
MOST_FILE_ENTRIES = 200  # The record may share a Secret's 1 MiB with the config itself.


def entries(config: ServeConfig) -> Iterator[Entry]:
    for name, scope in config.scopes():
        keys = ("Services", name) if name else ()
        yield from (((*keys, "TCP", port), entry) for port, entry in scope.get("TCP", {}).items())
        for host, site in scope.get("Web", {}).items():
            for path, handler in site.get("Handlers", {}).items():
                yield (*keys, "Web", host, "Handlers", path), handler
    yield from ((("AllowFunnel", host), True) for host in sorted(config.funnel))


def entries_of_file(config: ServeConfig) -> list[Entry]:
    """List the places that a serve file fills. They have no values, since tailscaled respells those."""
    places = [keys for keys, _ in entries(config) if keys[0] != "Services"]
    places += [("Services", name) for name in config.services]
    if config.document.get("Foreground"):
        places.append(("Foreground",))
    return [(keys, None) for keys in places] if len(places) <= MOST_FILE_ENTRIES else EVERYTHING
