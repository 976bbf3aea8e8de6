"""Taking an earlier run's kill switch away. Many starts only look for one, so this is kept apart and light."""

import asyncio
from collections.abc import Callable
from functools import partial

from containerboot.base import log, sysctls
from containerboot.base.converge import T, retry
from containerboot.base.troubles import Source, Topic, Troubles
from containerboot.features.kill_switch.plan import sink_link, tables_and_places
from containerboot.features.kill_switch.routes import remove_routes
from containerboot.forward.netfilter import Iptables, Nftables


async def remove_kill_switch(tunnel: str, troubles: Troubles) -> None:
    async def insist(step: Callable[[], T]) -> T:
        what = "remove the kill switch of an earlier run"
        return await retry(troubles, what, partial(asyncio.to_thread, step), 30, Source(Topic.KILL_SWITCH))

    was_there = sysctls.has_link(sink_link(tunnel))
    for backend in (Iptables(), Nftables()):
        for table, places in tables_and_places(tunnel).items():
            was_there |= await insist(partial(backend.remove, table, places))
    if was_there:
        await insist(partial(remove_routes, tunnel))
        log.info("Removed the kill switch of an earlier run, since CONTAINERBOOT_KILL_SWITCH is not set")
