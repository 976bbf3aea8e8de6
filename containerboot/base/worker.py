"""A thread for one blocking resource, so that its calls run one at a time and in order."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, TypeVarTuple

from containerboot.base.helper import Helper

T = TypeVar("T")
Args = TypeVarTuple("Args")

REST_SECONDS = 15


class Worker:
    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix=name)

    def run(self, function: Callable[[*Args], T], *args: *Args) -> asyncio.Future[T]:
        """Cancelling the result drops a call that has not begun. One that has runs on, ahead of the next."""
        return asyncio.get_running_loop().run_in_executor(self._thread, function, *args)


class HelperWorker:
    """A Helper as the event loop sees it: calls leave in order, and its process ends after a rest."""

    def __init__(self, helper: Helper) -> None:
        self._helper, self._worker = helper, Worker("helper")
        self._calls = 0
        self._rest: asyncio.TimerHandle | None = None

    async def call(self, function: str, *arguments: object) -> Any:
        self._calls += 1
        try:
            return await self._worker.run(self._helper.call, function, *arguments)
        finally:
            self._calls -= 1
            self._rest_later()

    def warm_up(self) -> None:
        """A call is likely soon."""
        self._worker.run(self._helper.start)
        self._rest_later()

    def _rest_later(self) -> None:
        if self._rest:
            self._rest.cancel()
        self._rest = asyncio.get_running_loop().call_later(REST_SECONDS, self._stop_if_idle)

    def _stop_if_idle(self) -> None:
        if not self._calls:
            self._worker.run(self._helper.stop)
