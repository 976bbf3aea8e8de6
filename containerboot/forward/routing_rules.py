"""The kernel's routing rules and tables. Every call blocks.

They are rarely needed, and pyroute2's part for them would stay in memory, so each call is a process that runs once.
"""

import errno
import importlib
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from containerboot.base import programs
from containerboot.base.errors import Transient
from containerboot.base.imports import skip_init

TAILSCALE_TABLE = 52
MAIN_TABLE = 254


def has_tailscale_rules() -> bool:
    return bool(in_child(_has_rules, "listed"))


def has_tailscale_routes(tunnel: str) -> bool:
    """Return whether tailscaled's routing rule for IPv4 is there, and its table has a route through this tunnel."""
    return bool(in_child(_has_routes, "listed", tunnel))


def _has_rules(netlink: Any, kinds: tuple[int, ...] = (socket.AF_INET, socket.AF_INET6)) -> bool:
    rules = (rule for kind in kinds for rule in netlink.get_rules(family=kind))
    return any(rule.get("table") == TAILSCALE_TABLE and not rule.get("dst_len") for rule in rules)


def _has_routes(netlink: Any, tunnel: str) -> bool:
    link = socket.if_nametoindex(tunnel)
    routes = netlink.get_routes(family=socket.AF_INET, table=TAILSCALE_TABLE)
    return any(route.get("oif") == link for route in routes) and _has_rules(netlink, (socket.AF_INET,))


def in_child(function: Callable[..., object], verb: str, *arguments: object) -> Any:
    """Call a module's function with pyroute2's IPRoute and `arguments`, which like its result pass as JSON."""
    # A launcher such as Nix's adds to the path from inside its script, so a new Python would not find us by itself.
    script = f"import sys; sys.path[:] = {sys.path!a}; import {__name__} as child; child._child(*sys.argv[1:])"
    argv = [sys.executable, "-I" if sys.flags.isolated else "-P", "-c", script, function.__module__, function.__name__]
    try:
        return msgspec.json.decode(programs.run(argv, msgspec.json.encode(arguments).decode()))
    except programs.Failed as error:
        raise Transient(f"the kernel's routing rules cannot be {verb}: {error.said or error}") from None


def _child(module: str, name: str) -> None:
    skip_init("pyroute2")
    from pyroute2.iproute.linux import IPRoute
    from pyroute2.netlink.exceptions import NetlinkError

    function = getattr(importlib.import_module(module), name)
    arguments = msgspec.json.decode(sys.stdin.buffer.read())
    try:
        with IPRoute() as netlink:
            sys.stdout.buffer.write(msgspec.json.encode(function(netlink, *arguments)))
    except (NetlinkError, OSError) as error:
        sys.exit(str(error))


@contextmanager
def if_supported() -> Iterator[None]:
    """Skip a change in a family that is off, or has no routing tables. Then tailscaled has no routes there either."""
    try:
        yield
    except Exception as error:
        if getattr(error, "code", 0) not in (errno.EAFNOSUPPORT, errno.EOPNOTSUPP, errno.EACCES):
            raise
