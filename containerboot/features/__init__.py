"""The parts of the entrypoint that settings turn on. Each keeps its own state, loops and reports together.

`run/wiring.py` makes the features that a mode has. This file loads before tailscaled's launch, so it has no asyncio.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from containerboot.base.tasks import Job
    from containerboot.base.troubles import Lack
    from containerboot.features.context import DaemonRun

UNHURRIED_SECONDS = 0.25  # What traffic does not need waits this long, so that traffic flows first.


class Feature:
    """One part of the entrypoint. A method that is not overridden does nothing."""

    def container_loops(self) -> Iterable[Job]:
        """Return the loops that run until the container stops."""
        return ()

    def login_loops(self, run: DaemonRun) -> Iterable[Job]:
        """Return the loops that run from before the login until this tailscaled ends."""
        return ()

    def daemon_loops(self, run: DaemonRun) -> Iterable[Job]:
        """Return the loops that run from the login until this tailscaled ends."""
        return ()

    async def after_stop(self) -> None:
        """Undo what must not outlast a stop that was asked for. The loops and tailscaled have ended."""

    def lacks(self, run: DaemonRun) -> Iterable[Lack]:
        """Return what is not in force, without any I/O. Health asks only while the node is running."""
        return ()
