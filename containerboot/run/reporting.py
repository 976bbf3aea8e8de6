"""The one report that /readyz, /metrics and the commands all read."""

import os

from containerboot import __version__
from containerboot.kube.plan import plan_secret
from containerboot.run.health import pending, why_unhealthy
from containerboot.run.report import Report, Trouble
from containerboot.run.stores import Runtime
from containerboot.settings.modes import describe_mode


def make_report(runtime: Runtime) -> Report:
    settings, snapshot = runtime.settings, runtime.store.snapshot
    tailnet, firewall = snapshot.tailnet, runtime.prepared.firewall
    served = snapshot.serve.config if snapshot.serve else None
    secret_state = _secret_state(runtime)
    return Report(
        version=__version__,
        mode=describe_mode(settings),
        started=runtime.started,
        pid=os.getpid(),
        daemon_pid=runtime.live_daemon.pid if runtime.live_daemon else None,
        daemon_restarts=runtime.daemon_restarts,
        state=tailnet.state.name if tailnet else "NotStarted",
        node=snapshot.node,
        unhealthy=why_unhealthy(snapshot),
        waiting=tuple(_waiting(runtime, secret_is_behind=secret_state == "behind")),
        firewall=firewall.backend.name if firewall else "",
        rules=snapshot.firewall.rules if snapshot.firewall else None,
        repairs=runtime.tallies["firewall"].repairs,
        served=tuple(served.proxies()) if served else (),
        served_services=tuple(sorted(served.services)) if served else (),
        advertised=tuple(sorted(tailnet.prefs.advertised)) if tailnet else (),
        certificates=tuple(runtime.certificates[domain] for domain in sorted(runtime.certificates)),
        secret_name=settings.state_secret,
        secret_state=secret_state,
    )


def _secret_state(runtime: Runtime) -> str:
    if runtime.secret is None:
        return ""
    if not runtime.secret.writable:
        return "read-only" if runtime.daemon else "behind"
    snapshot = runtime.store.snapshot
    return (
        "current"
        if snapshot.secret == plan_secret(runtime.settings, runtime.prepared.capability, snapshot)
        else "behind"
    )


def _waiting(runtime: Runtime, *, secret_is_behind: bool) -> list[Trouble]:
    """Known troubles, and then whatever is undone that none of them explains."""
    troubles = runtime.troubles.current()
    explained = {trouble.source.split()[0] for trouble in troubles}
    store = runtime.store
    undone = pending(runtime.settings, store.snapshot, secret_is_behind=secret_is_behind)
    return troubles + [
        Trouble(source, "", reason, store.changed_at(*FACTS_BEHIND[source]))
        for source, reason in undone
        if source not in explained
    ]


# Each kind of undone work has waited since the last change to one of these.
FACTS_BEHIND = {
    "shutdown": ("stopping",),
    "node": ("node",),
    "firewall": ("node",),
    "serve": ("node",),
    "config": ("node", "daemon_config"),
    "secret": ("node", "firewall", "serve"),
}
