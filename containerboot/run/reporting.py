"""The one report that /metrics and the commands read."""

import os

from containerboot import __version__
from containerboot.base.troubles import Topic
from containerboot.run.health import secret_state, waiting, why_unhealthy
from containerboot.run.report import Report
from containerboot.run.stores import Lasting, Parts
from containerboot.settings.modes import describe_mode


def make_report(parts: Parts, lasting: Lasting) -> Report:
    settings, life = parts.settings, lasting.life
    tailnet, firewall = life.bus.tailnet.value, life.firewall.value
    # With no TS_SERVE_CONFIG, a person may have changed it since we looked.
    served = life.served.value.config if life.served.value and settings.serve_config else None
    return Report(
        version=__version__,
        mode=describe_mode(settings),
        started=lasting.started,
        pid=os.getpid(),
        daemon_pid=lasting.live_daemon.process.pid if lasting.live_daemon else None,
        daemon_restarts=lasting.daemon_restarts,
        state=tailnet.state.name if tailnet else "NotStarted",
        node=life.bus.node.value,
        unhealthy=why_unhealthy(settings, life),
        waiting=tuple(waiting(parts, lasting)),
        firewall=parts.tables.backend_name if parts.tables else "",
        rules=firewall.rules if firewall else None,
        repairs=lasting.tallies[Topic.FIREWALL].repairs,
        served=tuple(served.proxies()) if served else (),
        served_services=tuple(sorted(served.services)) if served else (),
        advertised=tuple(sorted(tailnet.prefs.advertised)) if tailnet else (),
        certificates=tuple(schedule.certificate for _, schedule in sorted(lasting.certificates.value.items())),
        secret_name=settings.state_secret,
        secret_state=secret_state(parts, lasting),
        routes=(tailnet.prefs.advertise_routes or ()) if tailnet else (),
    )
