"""The groups by which the kill switch knows our own programs. tailscaled's mark is not on all that they send."""

import os
from contextlib import suppress

from containerboot.features.kill_switch.plan import GROUP, LOGIN_GROUP
from containerboot.settings.model import Settings

_PR_SET_DUMPABLE = 4


def join_group() -> bool:
    """Move to our group, and return whether that worked. It takes the SETGID capability."""
    import ctypes

    before = os.getegid()
    try:
        os.setresgid(GROUP, GROUP, GROUP)
    except OSError:
        return False
    with suppress(OSError):
        os.setgroups([*{*os.getgroups(), before}])
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0)  # Or tailscaled could not open our copy of its config.
    return True


def free_group(settings: Settings) -> int:
    """Return the group that needs no mark. It is not tailscaled's if that is a proxy, unless its state is in AWS."""
    return LOGIN_GROUP if settings.proxy_listeners and not settings.has_state_in_aws else GROUP
