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


class Threads(ThreadPoolExecutor):
    """A pool whose calls wait while the container has no pid left for a thread, where the usual one would raise."""

    def _adjust_thread_count(self) -> None:
        try:
            super()._adjust_thread_count()
        except RuntimeError:  # The call is queued already, so a thread that exists may yet take it.
            asyncio.get_running_loop().call_later(1, self._adjust_thread_count)


class Worker:
    def __init__(self, name: str) -> None:
        self._thread = Threads(max_workers=1, thread_name_prefix=name)

    def run(self, function: Callable[[*Args], T], *args: *Args) -> asyncio.Future[T]:
        """Queue a call for the thread. Cancelling drops a call that has not begun, but one that has begun runs on."""
        return asyncio.get_running_loop().run_in_executor(self._thread, function, *args)
