"""What the settings ask of a saved login: to stay as it is, to show another key, or to move to another server."""

import re
from binascii import crc32
from collections.abc import Iterable, Mapping
from enum import Enum, auto

from containerboot.settings.login import Login

# These two entries of the record of flags are no prefs.
SERVER = "login-server"
KEY_CHECKSUM = "key-checksum"
TAILSCALES_SERVER = "https://controlplane.tailscale.com"
_SAME_AS_TAILSCALES = ("", TAILSCALES_SERVER, "https://login.tailscale.com")


class Server(Enum):
    """How the login server of the settings stands to that of the saved login."""

    SAME = auto()
    MOVES = auto()
    HELD_BACK = auto()  # It differs, and TS_AUTH_ONCE forbids the login.
    DROPPED = auto()  # The flag has gone, and nothing shows that Tailscale's own service is meant.


def without_login(url: str) -> str:
    """Return a URL without its user and password."""
    return re.sub(r"^(\w+://)[^/]*@", r"\1", url)


def is_tailscales_server(url: str) -> bool:
    return url.rstrip("/").lower() in _SAME_AS_TAILSCALES


def is_same_server(one: str, other: str) -> bool:
    if is_tailscales_server(one) and is_tailscales_server(other):
        return True
    return without_login(one).rstrip("/").lower() == without_login(other).rstrip("/").lower()


def checksum_of(login: Login, secrets: Iterable[str]) -> str:
    """Return a short sign of the credential, or nothing if there is none. Keys are far too long to be found from it.

    The tags count too, since a server takes them at a login. hashlib would load OpenSSL, which is 2 MiB.
    """
    parts = [*secrets, *filter(None, map(login.flags.get, ("client-id", "audience")))]
    if not parts:
        return ""
    return f"{crc32(repr([*parts, login.flags.get('advertise-tags', '')]).encode()):08x}"


def recorded_checksum(recorded: Mapping[str, str], current: str) -> str:
    """Return the checksum of the key that was last used. A record of version 0.1.0 has none, and needs no login."""
    return recorded.get(KEY_CHECKSUM, current if recorded else "")


def judge_server(login: Login, saved_url: str, recorded: Mapping[str, str], *, has_new_key: bool) -> Server:
    if SERVER in login.flags:
        wanted = login.flags[SERVER]
        if not is_same_server(wanted, saved_url):
            return Server.HELD_BACK if login.ignores_changes else Server.MOVES
        has_other_password = "@" in wanted + saved_url and wanted != saved_url
        return Server.MOVES if has_other_password and not login.ignores_changes else Server.SAME
    if login.ignores_changes or is_tailscales_server(saved_url):
        return Server.SAME
    if login.flags.get("reset") == "true" or (SERVER in recorded and has_new_key):
        return Server.MOVES
    return Server.DROPPED if SERVER in recorded else Server.SAME
