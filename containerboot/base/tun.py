"""The tun device, which kernel mode needs."""

import errno
import os
import stat

from containerboot.base.errors import Refused
from containerboot.base.host import is_in_pod
from containerboot.base.own_process import MKNOD, has_capability

TUN = "/dev/net/tun"


def check_tun() -> bool:
    """Return whether the tun device exists. Raises Refused if it is unusable, or missing and cannot be made."""
    try:
        if not stat.S_ISCHR(os.stat(TUN).st_mode):
            raise Refused(f"{TUN} is not a device. {_tun_fix()}")
        os.close(os.open(TUN, os.O_RDWR))
    except FileNotFoundError:
        if not has_capability(MKNOD):
            raise Refused(f"{TUN} is missing, and this container may not make it. {_tun_fix()}") from None
        return False
    except OSError as error:
        fix = "Run `modprobe tun` on the host, or set TS_USERSPACE=true." if error.errno == errno.ENODEV else _tun_fix()
        raise Refused(f"{TUN} cannot be opened: {error.strerror}. {fix}") from None
    return True


def ensure_tun() -> None:
    if check_tun():
        return
    try:
        os.makedirs(os.path.dirname(TUN), 0o755, exist_ok=True)
        os.mknod(TUN, stat.S_IFCHR | 0o600, os.makedev(10, 200))
    except OSError as error:
        raise Refused(f"{TUN} is missing and cannot be made: {error.strerror}. {_tun_fix()}") from None
    check_tun()


def _tun_fix() -> str:
    if is_in_pod():
        return "Set securityContext.privileged, or ask a device plugin for it; or set TS_USERSPACE=true."
    return (
        f"List it under `devices:` ({TUN}:{TUN}), not under `volumes:`, and add NET_ADMIN;"
        " or make the container privileged; or set TS_USERSPACE=true."
    )
