"""The parts of the entrypoint that settings turn on. Each keeps its own state, loops and reports together.

`run/late.py` makes the features that a mode has. This file loads before tailscaled's launch, so it imports no asyncio.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from containerboot.base.tasks import Job
    from containerboot.base.troubles import Topic
    from containerboot.features.context import DaemonRun


class Lack(NamedTuple):
    """Something that a feature has not put in force yet. It makes a plain /readyz answer 503.

    One that lasts is logged and becomes an Event, as a trouble does.
    """

    topic: Topic
    reason: str
    is_unhealthy: bool = False  # Then /healthz and the kubelet's probe fail too.
    since: float = 0  # Unix time. 0 means since it was first seen.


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

    def lacks(self, run: DaemonRun) -> Iterable[Lack]:
        """Return what is not in force, without any I/O. Health asks only while the node is running."""
        return ()
