"""What the supervisor's parts share, across every life of the daemon."""

import asyncio
import signal
import time
from collections import defaultdict
from typing import TYPE_CHECKING

from containerboot.base.converge import Store, Tally
from containerboot.base.troubles import Troubles
from containerboot.base.worker import Worker
from containerboot.run.preflight import Prepared
from containerboot.run.report import Certificate
from containerboot.run.snapshot import ServePlan, Snapshot
from containerboot.tailscale.config_model import DaemonConfig
from containerboot.tailscale.localapi import LocalApi
from containerboot.tailscale.process import Daemon

if TYPE_CHECKING:
    from containerboot.kube.secret import StateSecret


class Runtime:
    def __init__(self, prepared: Prepared) -> None:
        self.prepared = prepared
        self.settings = prepared.settings
        self.started = time.time()
        self.store = Store(Snapshot(daemon_config=prepared.config))
        self.troubles = Troubles()
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self.api = LocalApi(self.settings.socket)
        self.secret: StateSecret | None = None
        self.kernel = Worker("netfilter")
        self.flows = Worker("conntrack")
        self.certificates: dict[str, Certificate] = {}  # The CA limits failures, so back-off must survive a crash.
        # The last that tailscaled took, for a life that begins while a file is one that it refuses.
        self.accepted_config: DaemonConfig | None = None
        self.accepted_serve: ServePlan | None = None
        self.has_booted = False
        self.daemon_restarts = 0
        self.daemon: Daemon | None = None
        self._waiter = Worker("tailscaled")

    @property
    def writable_secret(self) -> "StateSecret | None":
        return self.secret if self.secret and self.secret.writable else None

    @property
    def live_daemon(self) -> Daemon | None:
        return self.daemon if self.daemon and self.daemon.status is None else None

    def adopt(self, daemon: Daemon) -> None:
        if self.daemon:
            self.daemon.release()
        self.daemon = daemon
        self._daemon_exit = self._waiter.run(daemon.wait)

    async def daemon_exit(self, timeout_seconds: float | None = None) -> int | None:
        """Its status, or None if it still runs after the timeout."""
        await asyncio.wait([self._daemon_exit], timeout=timeout_seconds)
        return self._daemon_exit.result() if self._daemon_exit.done() else None

    async def kill_daemon(self) -> None:
        if self.live_daemon:
            self.live_daemon.send(signal.SIGKILL)
            await self.daemon_exit(5)
