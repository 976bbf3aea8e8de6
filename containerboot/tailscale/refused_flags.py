"""A flag that `tailscale set` refuses costs a node with a saved login neither its start nor its other flags."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from containerboot.base.errors import Problem
from containerboot.base.troubles import Source, Topic, Troubles

SOURCE = Source(Topic.CONFIG, "flags")
RETRY_SECONDS = 30

RunSet = Callable[[Mapping[str, str]], Awaitable[None]]


async def set_each(flags: Mapping[str, str], run_set: RunSet, troubles: Troubles) -> dict[str, str]:
    """The flags that are still refused."""
    accepted_risk = {name: value for name, value in flags.items() if name == "accept-risk"}
    reasons = {}
    for name in sorted(flags.keys() - accepted_risk.keys()):
        try:
            await run_set({name: flags[name], **accepted_risk})
        except Problem as error:
            reasons[name] = f"--{name} is not in force, since `tailscale set` failed: {error}. Correct its setting."
    troubles.report(SOURCE, reasons)
    return {name: flags[name] for name in reasons} | accepted_risk if reasons else {}


async def keep_trying(flags: Mapping[str, str], run_set: RunSet, troubles: Troubles) -> None:
    """The tailnet may yet allow them."""
    while flags:
        await asyncio.sleep(RETRY_SECONDS)
        flags = await set_each(flags, run_set, troubles)
