"""Reading the state that tailscaled has stored. Only a new auth key makes us change it: see kube/plan.py."""

from collections.abc import Mapping

import msgspec
from msgspec import Struct, field

from containerboot.tailscale.tailnet import Prefs

MACHINE_KEY, CURRENT_PROFILE, PROFILES = LOGIN_KEYS = ("_machinekey", "_current-profile", "_profiles")
FLAGS_RECORD = "containerboot_flags"  # Our own key, kept beside them in a Secret.


class _Identity(Struct):
    node_id: str = field(name="NodeID", default="")


class _Profile(Prefs, frozen=True):
    identity: _Identity | None = field(name="Config", default=None)


def profile_key(stored: Mapping[str, bytes]) -> str:
    return stored.get(CURRENT_PROFILE, b"").decode(errors="replace")


def stored_prefs(stored: Mapping[str, bytes]) -> _Profile | None:
    """Return the current profile's prefs, or None if they are in a form that we do not know."""
    try:
        return msgspec.json.decode(stored.get(profile_key(stored), b"{}"), type=_Profile)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def holds_login(stored: Mapping[str, bytes], node_id: str) -> bool:
    """Return whether a tailscaled that started on this state would be that node."""
    if not (all(map(stored.get, LOGIN_KEYS)) and stored[CURRENT_PROFILE] in stored[PROFILES]):
        return False
    profile = stored_prefs(stored)
    return profile is None or profile.identity == _Identity(node_id)


def state_is_whole(stored: Mapping[str, bytes]) -> bool:
    """Return whether tailscaled has stored all of a login or none. A stop in between loses a single-use key."""
    has_profile = any(key.startswith("profile-") for key in stored)
    return len({has_profile, *(key in stored for key in LOGIN_KEYS)}) == 1


def parse_state_file(raw: bytes) -> dict[str, bytes] | None:
    """Return a state file's keys, or None if it is sealed, as by --encrypt-state, or in an unknown form."""
    try:
        fields = msgspec.json.decode(raw or b"{}", type=dict[str, bytes | None])
    except (msgspec.DecodeError, ValueError):
        return None
    stored = {key: value for key, value in fields.items() if value}
    return None if stored and not any(key.startswith("_") for key in stored) else stored
