"""The one report that /metrics and the commands read."""

import os
from typing import TYPE_CHECKING

from containerboot import __version__
from containerboot.base.troubles import Topic
from containerboot.run.health import secret_state, waiting, why_unhealthy
from containerboot.run.report import Backend, Report
from containerboot.run.stores import Lasting, Parts
from containerboot.serve.cert_schedule import Certificate
from containerboot.settings.model import describe_extras, describe_mode
from containerboot.tailscale.localapi import Status

if TYPE_CHECKING:
    from containerboot.serve.model import ServeConfig


def serve_config_shown(parts: Parts, lasting: Lasting) -> "ServeConfig | None":
    life = lasting.life
    if not parts.settings.serves:
        return life.served_by_hand.value
    return life.served.value.config if life.served.value else None


def certificates(lasting: Lasting) -> list[Certificate]:
    known = {domain: Certificate(domain, expires=at) for domain, at in lasting.expiries.value.items()}
    known |= {domain: schedule.certificate for domain, schedule in lasting.certificates.value.items()}
    return [known[domain] for domain in sorted(known)]


def make_report(parts: Parts, lasting: Lasting, status: Status | None = None) -> Report:
    settings, life = parts.settings, lasting.life
    tailnet, firewall = life.bus.tailnet.value, life.firewall.value
    served, probes = serve_config_shown(parts, lasting), lasting.probes.value
    routes = list(served.routes()) if served else []
    probed = {
        Backend(each.service, each.backend, not probes[each.backend]) for each in routes if each.backend in probes
    }
    return Report(
        version=__version__,
        mode=describe_mode(settings),
        started=lasting.started,
        pid=os.getpid(),
        daemon_pid=lasting.live_daemon.process.pid if lasting.live_daemon else None,
        daemon_restarts=lasting.daemon_restarts,
        state=tailnet.state.name if tailnet else "NotStarted",
        node=life.bus.node.value,
        unhealthy=why_unhealthy(settings, lasting),
        waiting=tuple(waiting(parts, lasting)),
        firewall=parts.tables.backend_name if parts.tables else "",
        rules=firewall.rules if firewall else None,
        repairs=lasting.tallies[Topic.FIREWALL].repairs,
        served=tuple((route.served, route.backend) for route in routes),
        served_services=tuple(sorted(served.services)) if served else (),
        advertised=tuple(sorted(tailnet.prefs.advertised)) if tailnet else (),
        certificates=tuple(certificates(lasting)),
        secret_name=settings.state_secret,
        secret_state=secret_state(parts, lasting),
        routes=(tailnet.prefs.advertise_routes or ()) if tailnet else (),
        notices=tuple(lasting.notices.current()),
        daemon_version=lasting.daemon_version,
        key_expires=tailnet.grants.key_expires if tailnet else None,
        login_url=status.auth_url if status else "",
        public=tuple(served.public()) if served else (),
        backends=tuple(sorted(probed)),
        extras=describe_extras(settings),
    )
