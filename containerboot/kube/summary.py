"""What a Pod says of itself in its state Secret, for `fleet`. Fields may be added, but none changed."""

from collections.abc import Sequence

from msgspec import Struct

KEY = "containerboot_status"
MOST_LISTED, LONGEST_REASON = 5, 300


class Summary(Struct, frozen=True):
    version: str
    pod_uid: str = ""
    started: int = 0  # Unix time. It ties this to a Pod that is not told its UID, and is 0 in any other.
    troubles: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    tailscale_version: str = ""


def shortened(reasons: Sequence[str]) -> tuple[str, ...]:
    listed = [each if len(each) <= LONGEST_REASON else f"{each[:LONGEST_REASON]}..." for each in reasons[:MOST_LISTED]]
    more = len(reasons) - len(listed)
    return (*listed, f"and {more} more") if more else tuple(listed)
