"""The state that features share, by how long it lives. A Fact that holds None is unknown, never empty."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from containerboot.base.addresses import Address
from containerboot.base.converge import TICK_SECONDS, Applier, Tally, converge
from containerboot.base.facts import Fact
from containerboot.base.mounted import Condition, Loaded
from containerboot.base.tasks import Job, first_to_end
from containerboot.base.troubles import Troubles
from containerboot.forward.plan import FirewallPlan
from containerboot.forward.ruleset import Commit
from containerboot.serve.cert_schedule import Certificate, Schedule
from containerboot.serve.model import ServeConfig
from containerboot.serve.plan import Served
from containerboot.settings.model import Settings
from containerboot.tailscale.bus import Bus
from containerboot.tailscale.exit_node import Unseen
from containerboot.tailscale.localapi import ExitNode, LocalApi
from containerboot.tailscale.supervised import SupervisedDaemon
from containerboot.tailscale.watchdog import StatusCall

if TYPE_CHECKING:  # Most sidecars never load these.
    from containerboot.forward.services import EgressService, IngressService, Services
    from containerboot.tailscale.config_model import DaemonConfig


class Context:
    """What every feature may use, for as long as the container runs."""

    def __init__(self, settings: Settings, *, has_wrapper: bool) -> None:
        self.settings, self.api = settings, LocalApi(settings.socket, settings.state_file)
        self.has_wrapper = has_wrapper  # A script has started us, and may have gone on to change routes or rules.
        self.started = time.time()
        self.troubles = Troubles()  # What is reported here outlives tailscaled.
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self.stopping = Fact(False)
        self.readiness_asked_at = Fact(0.0)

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


class Shared:
    """The facts that one feature writes and another reads. They outlive tailscaled."""

    def __init__(self, config: DaemonConfig | None) -> None:
        self.config: Fact[Loaded[DaemonConfig]] = Fact(Loaded(Condition.GOOD, config) if config else Loaded())
        self.serve: Fact[Loaded[ServeConfig]] = Fact(Loaded())
        self.ingress: Fact[Loaded[Services[IngressService]]] = Fact(Loaded())
        self.egress: Fact[Loaded[Services[EgressService]]] = Fact(Loaded())
        self.backends: Fact[frozenset[Address] | None] = Fact(None)  # Of an ExternalName Service.
        self.targets: Fact[Mapping[str, frozenset[Address]] | None] = Fact(None)  # Of the names that UDP is sent to.
        self.commit: Fact[Commit | None] = Fact(None)  # The rules that the kernel holds.
        self.withdrawn: Fact[frozenset[str]] = Fact(frozenset())  # Services that are left to another replica for now.
        self.schedules: Fact[dict[str, Schedule]] = Fact({})  # Of the certificates that we obtain.
        self.expiries: Fact[Mapping[str, float]] = Fact({})  # Of the other certificates.
        self.exported: Fact[Mapping[str, float]] = Fact({})  # When the pair in CONTAINERBOOT_CERT_DIR expires, or 0.

    def certificates(self) -> list[Certificate]:
        known = {domain: Certificate(domain, expires=at) for domain, at in self.expiries.value.items()}
        known |= {domain: schedule.certificate for domain, schedule in self.schedules.value.items()}
        return [known[domain] for domain in sorted(known)]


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
        # Receipts: what is known to be in force.
        self.loaded_config: Fact[DaemonConfig | None] = Fact(None)
        self.stored_id: Fact[str | None] = Fact(None)
        self.firewall: Fact[FirewallPlan | None] = Fact(None)
        self.served: Fact[Served | None] = Fact(None)
        self.serve_bytes: Fact[int | None] = Fact(None)
        # On a replica that only reads them: when each that tailscaled holds ends, or 0 if it has none that works.
        self.held_certificates: Fact[dict[str, float]] = Fact({})
        self.missing_certificates: Fact[frozenset[str] | None] = Fact(None)

    @property
    def live_daemon(self) -> SupervisedDaemon | None:
        return self.daemon if self.daemon and self.daemon.is_running else None

    @property
    def is_off_by_hand(self) -> bool:
        """Whether a person has run `tailscale down` or `logout`, which a crash must not undo."""
        prefs = self.bus.prefs.value
        return prefs.is_off_by_hand if self.is_logged_in and prefs else self.starts_off_by_hand
