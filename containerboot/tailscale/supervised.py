"""The tailscaled process as the event loop sees it: waiting for its end, and ending it."""

import asyncio
import signal

from containerboot.base.tasks import Worker
from containerboot.tailscale.process import Daemon

KILL_SECONDS = 5
LAST_WORDS_POLLS = 20
POLL_SECONDS = 0.01


class SupervisedDaemon:
    def __init__(self, process: Daemon) -> None:
        self.process = process
        self._exit = Worker("tailscaled").run(process.wait)

    @property
    def is_running(self) -> bool:
        return self.process.status is None

    async def exit(self, timeout_seconds: float | None = None) -> int | None:
        """Wait for tailscaled to end, and return its status, or None if it still runs after the timeout."""
        await asyncio.wait([self._exit], timeout=timeout_seconds)
        return self.process.status

    async def show_last_lines(self) -> None:
        """Log tailscaled's last lines, if CONTAINERBOOT_DAEMON_LOG=quiet hid them."""
        if output := self.process.output:
            for _ in range(LAST_WORDS_POLLS):  # To join its reader would take a thread, and there may be no pid left.
                if output.has_ended:
                    break
                await asyncio.sleep(POLL_SECONDS)
            output.show_last()

    async def stop(self, patience_seconds: float) -> bool:
        """Stop tailscaled, and return False if it had to be killed."""
        self.process.send(signal.SIGTERM)
        if await self.exit(patience_seconds) is not None:
            return True
        await self.kill()
        return False

    async def kill(self) -> None:
        self.process.send(signal.SIGKILL)
        await self.exit(KILL_SECONDS)
