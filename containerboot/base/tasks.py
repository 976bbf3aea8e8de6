"""Running things side by side."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, NoReturn

Job = Coroutine[Any, Any, object]


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A TaskGroup that raises its first error as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def first_to_end(*jobs: Job) -> None:
    """Run until one job returns or raises, and cancel the rest."""
    async with task_group() as group:
        _, others = await asyncio.wait([group.create_task(job) for job in jobs], return_when=asyncio.FIRST_COMPLETED)
        for task in others:
            task.cancel()


async def forever() -> NoReturn:
    while True:
        await asyncio.Event().wait()
