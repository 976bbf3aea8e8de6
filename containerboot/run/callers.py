"""Whether a request to our routes comes from the tailnet. Reasons and debug pages are for the container's own side."""

import asyncio

from containerboot.base import sockets
from containerboot.base.addresses import Address, Endpoint, is_tailnet_address
from containerboot.base.errors import Shortage
from containerboot.base.http_client import Request
from containerboot.features.context import DaemonRun

LOOK_SECONDS = 1


async def is_from_a_peer(request: Request, run: DaemonRun) -> bool:
    """Where that cannot be told, the answer is yes."""
    node = run.bus.tailnet.value and run.bus.tailnet.value.node
    daemon = run.live_daemon
    if not (request.client and daemon):
        return False
    source = Address(request.client.host)
    own = node.addresses if node else ()
    try:
        if not (source.startswith("127.") or source == request.local_address or sockets.is_local(source)):
            return request.local_address in own or (
                is_tailnet_address(source) and sockets.source_towards(source) in own
            )
        async with asyncio.timeout(LOOK_SECONDS):
            return await asyncio.to_thread(_holds, daemon.process.pid, request.client)
    except (Shortage, OSError, TimeoutError):
        return True


def _holds(daemon_pid: int, client: Endpoint) -> bool:
    """Return whether tailscaled made the connection, as it does for each peer in userspace mode.

    Its own `whois` would tell too, but holds its main lock for 180 ms whenever the answer is no.
    """
    import psutil  # 0.9 MiB, which a node that is well never needs.

    try:
        connections = psutil.Process(daemon_pid).net_connections("tcp6" if ":" in client.host else "tcp4")
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True
    return any(tuple(each.laddr) == client for each in connections)
