"""Running things side by side."""

import asyncio
from collections.abc import Coroutine
from typing import Any, NoReturn


async def first_to_end(*jobs: Coroutine[Any, Any, object]) -> None:
    """Run until one job returns or raises, and cancel the rest. Unlike a TaskGroup's, the error comes unwrapped."""
    tasks = [asyncio.create_task(job, name=getattr(job, "__qualname__", None)) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()


async def forever() -> NoReturn:
    while True:
        await asyncio.Event().wait()
