"""Whether the control server still talks to this node.

A deleted device stays in Running, and the bus says nothing of it for eight minutes.
"""

import asyncio
from typing import NoReturn

from containerboot.base.errors import Problem
from containerboot.run.stores import Runtime

POLL_SECONDS, RECHECK_SECONDS = 15, 2
MISSES = 3  # A reconnection takes a moment, and is no trouble.
REASON = (
    "The control server is not talking to this node: it cannot be reached, or the device was deleted from the tailnet."
    " Look for the device in the admin console; if it is gone, restart with a new auth key."
)


async def follow_control(runtime: Runtime) -> NoReturn:
    misses = 0
    try:
        while True:
            await asyncio.sleep(RECHECK_SECONDS if misses else POLL_SECONDS)
            try:
                own = (await runtime.api.status()).own
            except Problem:
                continue
            misses = misses + 1 if runtime.store.snapshot.node and not (own and own.online) else 0
            runtime.troubles.set("control", REASON if misses >= MISSES else "")
    finally:
        runtime.troubles.forget("control")
