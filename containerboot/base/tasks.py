"""Running things side by side: task groups, and a thread for each blocking resource."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from types import CoroutineType
from typing import Any, NoReturn, TypeVar, TypeVarTuple

Job = Coroutine[Any, Any, object]
T = TypeVar("T")
Args = TypeVarTuple("Args")


class LoopDied(Exception):
    """A bug: something that was kept in force no longer is."""


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A TaskGroup that raises its first error as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def start_loop(tasks: asyncio.TaskGroup, loop: Job, owner: str = "") -> asyncio.Task[None]:
    """Run a background loop, which ends only by returning, by raising, or because its task is cancelled.

    A loop that awaits another's cancelled task is cancelled with it, and a TaskGroup takes that for a normal end.
    """
    assert isinstance(loop, CoroutineType)
    name = f"{loop.__qualname__} of {owner}" if owner else loop.__qualname__

    async def run() -> None:
        try:
            await loop
        except asyncio.CancelledError as error:
            if task.cancelling():
                raise
            raise LoopDied(f"the loop {name} has ended, though nothing stopped it") from error

    task = tasks.create_task(run(), name=name)
    task.add_done_callback(lambda _: loop.close())  # Python warns of a coroutine that was never begun.
    return task


async def first_to_end(*jobs: Job) -> None:
    """Run until one job returns or raises, and cancel the rest."""
    async with task_group() as group:
        tasks = [start_loop(group, job) for job in jobs]
        _, others = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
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
