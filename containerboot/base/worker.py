"""A thread for one blocking resource, so that its calls run one at a time and in order."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Worker:
    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix=name)

    def run(self, function: Callable[[*Args], T], *args: *Args) -> asyncio.Future[T]:
        """Cancelling the result drops a call that has not begun. One that has runs on, ahead of the next."""
        return asyncio.get_running_loop().run_in_executor(self._thread, function, *args)
