"""The state that features share, by how long it lives. A Fact that holds None is unknown, never empty."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from containerboot.base.converge import TICK_SECONDS, Applier, Tally, converge
from containerboot.base.facts import Fact
from containerboot.base.tasks import Job, first_to_end
from containerboot.base.troubles import Troubles
from containerboot.forward.plan import FirewallPlan
from containerboot.serve.plan import Served
from containerboot.settings.model import Settings
from containerboot.tailscale.bus import Bus
from containerboot.tailscale.exit_node import Unseen
from containerboot.tailscale.localapi import ExitNode, LocalApi
from containerboot.tailscale.supervised import SupervisedDaemon
from containerboot.tailscale.watchdog import StatusCall

if TYPE_CHECKING:  # Most sidecars never load these.
    from containerboot.tailscale.config_model import DaemonConfig


class Context:
    """What every feature may use, for as long as the container runs."""

    def __init__(self, settings: Settings, *, has_wrapper: bool) -> None:
        self.settings = settings
        self.api = LocalApi(settings.socket, settings.state_file)
        self.has_wrapper = has_wrapper  # A script has started us, and may have gone on to change routes or rules.
        self.started = time.time()
        self.troubles = Troubles()  # What is reported here outlives tailscaled.
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self.stopping = Fact(False)
        self.readiness_asked_at = Fact(0.0)
        self.leftovers_are_gone = Fact(False)  # An earlier run's kill switch and resolver.

    async def keep(self, applier: Applier[Any], troubles: Troubles, *, ends_at_stop: bool = False) -> None:
        """Run an applier, and count its work for /metrics."""
        loop = partial(converge, applier, troubles, self.tallies[applier.topic])
        await (self.until_stopping(loop) if ends_at_stop else loop())

    async def until_stopping(self, loop: Callable[[], Job]) -> None:
        """Run a loop until the stop signal, after which it could undo the drain or start tailscaled again."""
        await first_to_end(loop(), self.stopping.until(bool))

    def note_readiness_question(self) -> None:
        """Bring forward the audits that cost too much for an idle proxy, since someone wants a current answer."""
        if time.monotonic() - self.readiness_asked_at.value >= TICK_SECONDS:
            self.readiness_asked_at.set(time.monotonic())


class DaemonRun:
    """One tailscaled process, and what we have put in force with it. Each restart of tailscaled makes a new one."""

    def __init__(self, context: Context, daemon: SupervisedDaemon | None, before: DaemonRun | None = None) -> None:
        self.daemon = daemon  # Until the launch, the process of the run before.
        self.restarts: int = before.restarts + 1 if before else 0
        self.version: str = before.version if before else ""
        self.has_booted: bool = bool(before and before.has_booted)  # This run or an earlier one has logged in.
        self.starts_off_by_hand: bool = bool(before and before.is_off_by_hand)
        # Once the settings' flags are in force, a restart of tailscaled leaves the prefs as a person may have set them.
        self.flags_are_in_force: bool = bool(before and before.flags_are_in_force)
        self.is_logged_in = False  # It stays true after a logout.
        self.login_is_put_off = Fact(False)
        self.socket_is_overdue = Fact(False)
        self.has_withdrawn = Fact(False)  # A replica that is stopping has handed its Services over.
        self.troubles = context.troubles.of_next_daemon()
        self.bus = Bus()
        self.status_call = StatusCall(context.api)
        self.exit_node: Fact[ExitNode | Unseen] = Fact(Unseen.NOT_CHECKED)
        # Receipts: what is known to be in force. Each has one writer.
        self.loaded_config: Fact[DaemonConfig | None] = Fact(None)  # features/config_file/
        self.stored_id: Fact[str | None] = Fact(None)  # features/stored_login.py
        self.firewall: Fact[FirewallPlan | None] = Fact(None)  # features/forwarding.py
        self.served: Fact[Served | None] = Fact(None)  # serve/apply.py
        self.serve_bytes: Fact[int | None] = Fact(None)  # serve/apply.py
        self.receive_buffer_bytes: Fact[int | None] = Fact(None)  # features/capacity/

    @property
    def live_daemon(self) -> SupervisedDaemon | None:
        return self.daemon if self.daemon and self.daemon.is_running else None

    def served_services(self) -> set[str]:
        """Return the Services for which a serve config or a forward is in force."""
        served = self.served.value
        firewall = self.firewall.value
        return {*(served.config.services if served else ()), *((firewall and firewall.ingress) or ())}

    @property
    def is_off_by_hand(self) -> bool:
        """Whether a person has run `tailscale down` or `logout`, which a crash must not undo."""
        prefs = self.bus.prefs.value
        return prefs.is_off_by_hand if self.is_logged_in and prefs else self.starts_off_by_hand
