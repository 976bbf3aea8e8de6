"""A volume on /var/lib/tailscale that no variable names. It holds the state, unless it may be another node's.

A file of ours marks the volume, and is locked while a container uses it. Its first line names that container, and the
others name those that found it locked, which never take it.
"""

import fcntl
import os
import socket
import stat
from contextlib import suppress

from containerboot.base import files, host
from containerboot.base.errors import Refused
from containerboot.settings.flags import daemon_flag
from containerboot.settings.model import Settings

DIRECTORY = "/var/lib/tailscale"
MARKER = f"{DIRECTORY}/containerboot-volume"
ANOTHERS = "is another container's"


def is_unnamed_volume(settings: Settings) -> bool:
    """Return whether a volume is there, and no setting says where state goes."""
    has_flag = any(daemon_flag(settings.daemon_args, flag) is not None for flag in ("state", "statedir"))
    if has_flag or settings.logs_out or not settings.state_is_in_memory:
        return False
    return host.mount_of(DIRECTORY)[0] == os.path.realpath(DIRECTORY)


def why_unusable(settings: Settings) -> str:
    """Return what completes "the volume ...", or nothing. This changes nothing."""
    try:
        names = set(os.listdir(DIRECTORY)) - {"lost+found"}
        os.chmod(DIRECTORY, stat.S_IMODE(os.stat(DIRECTORY).st_mode))  # tailscaled must be able to.
        listed = (files.read_file(MARKER) or b"").splitlines()
    except (OSError, Refused):
        return f"is read-only, or not user {os.geteuid()}'s"
    if names and os.path.basename(MARKER) not in names:
        return "holds files that may be another node's"
    return ANOTHERS if _label(settings) in listed[1:] else ""


def claim(settings: Settings) -> str:
    """Lock the volume for as long as this process lives. Return why that cannot be done, or nothing."""
    label = _label(settings)
    try:
        descriptor = os.open(MARKER, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        listed = os.read(descriptor, 1 << 16).splitlines()
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if listed and label not in listed:
                os.write(descriptor, label + b"\n")
            os.close(descriptor)
            return ANOTHERS
    except OSError as error:
        return f"cannot be locked ({error.strerror})"
    if listed[:1] != [label]:
        with suppress(OSError):  # A full disk must not cost a saved login.
            os.ftruncate(descriptor, 0)
            os.write(descriptor, b"\n".join([label, *listed[1:], b""]))
    return ""


def _label(settings: Settings) -> bytes:
    """Replicas that ask for one name are alike, so any of them may have the volume."""
    return ascii(settings.login.flags.get("hostname") or socket.gethostname()).encode()
