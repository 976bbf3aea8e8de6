"""Taking an earlier run's kill switch away. Many starts only look for one, so this is kept apart and light."""

import asyncio
from collections.abc import Callable
from functools import partial

from containerboot.base import log
from containerboot.base.converge import T, retry
from containerboot.base.troubles import Source, Topic, Troubles
from containerboot.features.kill_switch import kill_switch_table
from containerboot.features.kill_switch.plan import places
from containerboot.forward.netfilter import Iptables, Nftables
from containerboot.forward.routing_rules import route_around_tunnel


async def remove_kill_switch(tunnel: str, troubles: Troubles) -> None:
    async def insist(step: Callable[[], T]) -> T:
        what = "remove the kill switch of an earlier run"
        return await retry(troubles, what, partial(asyncio.to_thread, step), 30, Source(Topic.KILL_SWITCH))

    for backend in (Iptables(), Nftables()):
        if await insist(partial(backend.remove, kill_switch_table(tunnel), places(tunnel))):
            await insist(partial(route_around_tunnel, ()))
            log.info("Removed the kill switch of an earlier run, since CONTAINERBOOT_KILL_SWITCH is not set")
