"""The kill switch: the app's traffic leaves by the exit node or not at all.

It has two layers, each enough alone: the firewall rules of `plan`, and the routes of `routes`. close_first.sh begins
the second, `apply` writes both, `nat` keeps working what the tunnel would break, `feature` keeps all in force, and
`undo` removes all. Every start loads this file, so it holds only what must be cheap.
"""

import os
from collections.abc import Mapping
from contextlib import suppress

from containerboot.base import own_process, sysctls
from containerboot.settings.kill_switch import SETTING
from containerboot.settings.model import Settings, sink_link
from containerboot.settings.read import NO_TUNNEL, tunnel_name

CLOSE_FIRST = os.path.join(os.path.dirname(__file__), "close_first.sh")
STAYS_CLOSED = (
    "The kill switch keeps this network closed until a start succeeds, so that nothing leaves outside the exit node."
)
SHUT_IN = (
    "The kill switch of an earlier run still closes this network, and cannot be removed without NET_ADMIN. Start once"
    " with that capability, or make the container's network anew."
)


def close_first(environ: Mapping[str, str]) -> None:
    """Run close_first.sh, as the image's PID 1 has done already. If it fails, preflight closes the network."""
    has_own_config = environ.get("TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR") and not environ.get("TS_INTERNAL_APP")
    if not (environ.get(SETTING) or "-exit-node" in environ.get("TS_EXTRA_ARGS", "") or has_own_config):
        return
    tunnel = tunnel_name(environ)
    if tunnel != NO_TUNNEL and not sysctls.has_link(sink_link(tunnel)):
        quiet = [(os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]
        with suppress(OSError):
            os.waitpid(
                os.posix_spawnp("sh", ["sh", CLOSE_FIRST, tunnel, sink_link(tunnel)], environ, file_actions=quiet), 0
            )


def is_closed(environ: Mapping[str, str]) -> bool:
    return sysctls.has_link(sink_link(tunnel_name(environ)))


def is_shut_in(settings: Settings) -> bool:
    is_anothers = settings.userspace and sysctls.has_link(settings.tunnel)
    return sysctls.has_link(sink_link(settings.tunnel)) and not (
        is_anothers or own_process.has_capability(own_process.NET_ADMIN)
    )
