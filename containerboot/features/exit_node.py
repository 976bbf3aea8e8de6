"""An exit node with no kill switch: one that nothing can use, and one whose tunnel the container must not outlive."""

from collections.abc import Iterator
from functools import partial

from containerboot.base.errors import Fatal
from containerboot.base.tasks import Job
from containerboot.base.troubles import Lack, Topic
from containerboot.features import Feature
from containerboot.features.context import Context, DaemonRun
from containerboot.settings.environment import KERNEL_MODE_FIX
from containerboot.tailscale.tailnet import Tailnet

WHY_IT_ENDS = "With no kill switch, traffic would now leave outside the exit node, so the container ends."
_UNUSED = (
    f"nothing can use the exit node, since userspace mode has no tunnel. {KERNEL_MODE_FIX} and /dev/net/tun; or set"
    " TS_SOCKS5_SERVER and have the app use that"
)


class BareExitNode(Feature):
    def __init__(self, context: Context) -> None:
        self._context = context
        self._is_useless = context.settings.userspace and not context.settings.proxy_listeners

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        if self._context.settings.ends_with_tunnel:
            yield self._context.until_stopping(partial(_end_with_tunnel, run))

    def lacks(self, run: DaemonRun) -> Iterator[Lack]:
        if self._is_useless and (prefs := run.bus.prefs.value) and prefs.has_exit_node:
            yield Lack(Topic.ROUTE, _UNUSED)


async def _end_with_tunnel(run: DaemonRun) -> None:
    def is_logged_out(tailnet: Tailnet | None) -> bool:
        return bool(tailnet and tailnet.is_logged_out and tailnet.prefs.has_exit_node)

    await run.bus.tailnet.until(is_logged_out)
    raise Fatal(f"The node is logged out, as when its key has expired. {WHY_IT_ENDS}")
