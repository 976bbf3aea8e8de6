"""Running things side by side: task groups, and a thread for each blocking resource."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, NoReturn, TypeVar, TypeVarTuple

Job = Coroutine[Any, Any, object]
T = TypeVar("T")
Args = TypeVarTuple("Args")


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


class Worker:
    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix=name)

    def run(self, function: Callable[[*Args], T], *args: *Args) -> asyncio.Future[T]:
        """Queue a call for the thread. Cancelling drops a call that has not begun, but one that has begun runs on."""
        return asyncio.get_running_loop().run_in_executor(self._thread, function, *args)
