"""The kernel's routing rules. Every call blocks.

They are rarely needed, and pyroute2's part for them would stay in memory, so each call is a process that runs once.
"""

import errno
import socket
import sys
from typing import Any

from containerboot.base import programs
from containerboot.base.errors import Transient
from containerboot.base.imports import skip_init
from containerboot.base.sockets import socket_family

_TAILSCALE_TABLE, _MAIN_TABLE = 52, 254
_BYPASS_PRIORITY = 5151  # tailscaled's own rules begin at 5210.


def has_tailscale_rules() -> bool:
    return str(_TAILSCALE_TABLE) in _in_child("listed").split()


def route_around_tunnel(ranges: tuple[str, ...]) -> None:
    """Send these ranges, and no others, by the main table. An exit node's routes would take the local subnets too."""
    _in_child("changed", *ranges)


def _in_child(what: str, *ranges: str) -> str:
    # A launcher such as Nix's adds to the path from inside its script, so a new Python would not find us by itself.
    script = f"import sys; sys.path[:] = {sys.path!a}; import {__name__} as child; child._child(*sys.argv[1:])"
    try:
        return programs.run([sys.executable, "-I" if sys.flags.isolated else "-P", "-c", script, what, *ranges])
    except programs.Failed as error:
        raise Transient(f"the kernel's routing rules cannot be {what}: {error.said or error}") from None


def _child(what: str, *ranges: str) -> None:
    skip_init("pyroute2")
    from pyroute2.iproute.linux import IPRoute
    from pyroute2.netlink.exceptions import NetlinkError

    def change(command: str, prefix: str) -> None:
        address, _, bits = prefix.partition("/")
        where = {"family": socket_family(address), "dst": address, "dst_len": int(bits)}
        try:
            netlink.rule(command, priority=_BYPASS_PRIORITY, table=_MAIN_TABLE, **where)
        except NetlinkError as error:
            if error.code not in (errno.EAFNOSUPPORT, errno.EOPNOTSUPP):  # Then tailscaled has no table either.
                raise

    try:
        with IPRoute() as netlink:
            rules = [rule for kind in (socket.AF_INET, socket.AF_INET6) for rule in netlink.get_rules(family=kind)]
            if what == "listed":
                print(*(rule.get("table") for rule in rules))
                return
            present = {f"{rule.get('dst')}/{rule['dst_len']}" for rule in rules if _is_ours(rule)}
            for prefix in sorted(present ^ set(ranges)):
                change("del" if prefix in present else "add", prefix)
    except (NetlinkError, OSError) as error:
        sys.exit(str(error))


def _is_ours(rule: Any) -> bool:
    return bool(rule["dst_len"]) and (rule.get("priority"), rule.get("table")) == (_BYPASS_PRIORITY, _MAIN_TABLE)
