"""All that is known, in two stores by lifetime, and the parts that act. Loops are given only what they use of these.

A Fact that holds None is unknown, never empty.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

from containerboot.base.converge import Tally
from containerboot.base.facts import Fact
from containerboot.base.mounted import Condition, Loaded
from containerboot.base.troubles import Notices, Trouble, Troubles
from containerboot.tailscale.bus import Bus
from containerboot.tailscale.localapi import LocalApi
from containerboot.tailscale.watchdog import StatusCall

if TYPE_CHECKING:  # A mode never imports what it lacks.
    from containerboot.base.addresses import Address
    from containerboot.forward.plan import FirewallPlan
    from containerboot.forward.ruleset import Commit
    from containerboot.forward.services import EgressService, IngressService, Services
    from containerboot.forward.tables import Tables
    from containerboot.kube.plan import Claims
    from containerboot.kube.secret import StateSecret
    from containerboot.run.preflight import Prepared
    from containerboot.serve.cert_schedule import Schedule
    from containerboot.serve.model import ServeConfig
    from containerboot.serve.plan import Served, ServePlan
    from containerboot.serve.probe import Prober
    from containerboot.tailscale.config_model import DaemonConfig
    from containerboot.tailscale.watchdog import SupervisedDaemon


INQUIRY_SECONDS = 12


class Parts:
    """The ways to the outside world. They are made once, and hold no facts."""

    def __init__(self, prepared: Prepared, secret: StateSecret | None, tables: Tables | None) -> None:
        self.prepared, self.settings = prepared, prepared.settings
        self.api = LocalApi(self.settings.socket)
        self.secret, self.tables = secret, tables

    @property
    def writable_secret(self) -> StateSecret | None:
        return self.secret if self.secret and self.secret.writable else None


class Life:
    """Made anew for each tailscaled, so there is nothing to reset."""

    def __init__(self, api: LocalApi) -> None:
        self.troubles = Troubles()
        self.bus = Bus()
        self.status_call = StatusCall(api)
        self.login_is_put_off = Fact(False)
        self.is_logged_in = False  # It has been, at least once.
        self.exit_node_fault = Fact("the exit node is not checked yet")  # Only the kill switch asks.
        # Receipts: what is in force.
        self.loaded_config: Fact[DaemonConfig | None] = Fact(None)
        self.stored_id: Fact[str | None] = Fact(None)
        self.firewall: Fact[FirewallPlan | None] = Fact(None)
        self.served: Fact[Served | None] = Fact(None)
        self.served_by_hand: Fact[ServeConfig | None] = Fact(None)  # As last seen, where no setting says what to serve.
        self.serve_bytes: Fact[int | None] = Fact(None)
        self.missing_certificates: Fact[frozenset[str] | None] = Fact(None)
        self.claimed: Fact[Claims | None] = Fact(None)


class Lasting:
    """What outlives tailscaled."""

    def __init__(self, config: DaemonConfig | None, life: Life) -> None:
        self.started = time.time()
        self.troubles = Troubles()
        self.notices = Notices()
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self.stopping = Fact(False)
        self.has_withdrawn = Fact(False)  # A replica has handed its Services over.
        self.readiness_asked_at = Fact(0.0)
        # Inputs.
        self.config: Fact[Loaded[DaemonConfig]] = Fact(Loaded(Condition.GOOD, config) if config else Loaded())
        self.serve: Fact[Loaded[ServeConfig]] = Fact(Loaded())
        self.ingress: Fact[Loaded[Services[IngressService]]] = Fact(Loaded())
        self.egress: Fact[Loaded[Services[EgressService]]] = Fact(Loaded())
        self.backends: Fact[frozenset[Address] | None] = Fact(None)
        self.targets: Fact[Mapping[str, frozenset[Address]] | None] = Fact(None)  # CONTAINERBOOT_SERVE's names.
        # The last that tailscaled took, for a life that begins while a file is one that it refuses.
        self.accepted_config: Fact[DaemonConfig | None] = Fact(None)
        self.accepted_serve: Fact[ServePlan | None] = Fact(None)
        self.commit: Fact[Commit | None] = Fact(None)
        self.flows_follow: Fact[Commit | None] = Fact(None)  # The rules that running UDP flows were last moved to.
        self.certificates: Fact[dict[str, Schedule]] = Fact({})
        self.expiries: Fact[Mapping[str, float]] = Fact({})  # Of the certificates that we do not obtain.
        self.probes: Fact[Mapping[str, str]] = Fact({})
        self.prober: Prober | None = None
        self.has_certificate_files = Fact(False)
        self.rules_in_place = Fact(True)  # A kill switch is in place before there is a supervisor.
        self.secret_is_reset = Fact(False)
        self.flags_record: Fact[bytes | None] = Fact(None)
        # The lives so far.
        self.life = life
        self.daemon: SupervisedDaemon | None = None
        self.daemon_restarts = 0
        self.daemon_version = ""
        self.restarted_for_missing_rules = Fact(False)
        self.has_booted = False
        self.is_off_by_hand = False

    @property
    def live_daemon(self) -> SupervisedDaemon | None:
        return self.daemon if self.daemon and self.daemon.is_running else None

    def inquire(self) -> None:
        """Someone wants to know whether we are ready, so the audits that cost too much for an idle proxy run now."""
        if time.monotonic() - self.readiness_asked_at.value >= INQUIRY_SECONDS:
            self.readiness_asked_at.set(time.monotonic())

    def all_troubles(self) -> list[Trouble]:
        return self.troubles.current() + self.life.troubles.current()
