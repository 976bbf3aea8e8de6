"""Our own Prometheus series, which follow tailscaled's on /metrics.

The text format is written here: prometheus_client, with its TLS and its HTTP server, would add 9 MiB.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import psutil

from containerboot import __commit__
from containerboot.base import log
from containerboot.run.report import Figures, Report

MOST_SUBJECTS = 20  # For each kind of trouble or notice.
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
_PER_APPLIER = (
    ("apply", "runs", "Attempts to bring an outside resource up to date."),
    ("apply_failures", "failures", "Attempts that failed."),
    ("apply_seconds", "seconds", "Time spent in attempts."),
    ("repairs", "repairs", "Times that someone else's change was found and undone."),
)


def own_metrics(report: Report, figures: Figures) -> bytes:
    return "".join(_series(report, figures)).encode(errors="replace")


def _family(name: str, meaning: str, labels: tuple[str, ...], samples: Mapping[Any, float]) -> str:
    """Return the text of one metric. `samples` has each value by the values of its labels."""
    name = f"containerboot_{name}"
    kind = "counter" if name.endswith("_total") else "gauge"
    lines = [f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n"]
    for texts, value in samples.items():
        pairs = ",".join(f'{label}="{text.translate(_ESCAPES)}"' for label, text in zip(labels, texts, strict=True))
        lines.append(f"{name}{{{pairs}}} {float(value)}\n" if pairs else f"{name} {float(value)}\n")
    return "".join(lines)


def _by_subject(pairs: Iterable[tuple[str, str]]) -> Mapping[tuple[str, ...], float]:
    counts: Counter[tuple[str, ...]] = Counter()
    of_kind: Counter[str] = Counter()
    for kind, subject in sorted(pairs):
        of_kind[kind] += 1
        counts[kind, log.clean(subject)[:200] if of_kind[kind] <= MOST_SUBJECTS else "others"] += 1
    return counts


def _series(report: Report, figures: Figures) -> Iterator[str]:
    process = psutil.Process()
    unlabelled = (
        ("healthy", "1 while /healthz is 200.", not report.unhealthy),
        ("ready", "1 while everything configured is in force.", not report.waiting),
        ("daemon_up", "1 while tailscaled answers.", figures.daemon_up),
        ("control_connected", "1 while the control server talks to this node.", figures.control_connected),
        ("waiting", "Things that are not in force.", len(report.waiting)),
        ("forward_rules", "Forwarding rules in force.", len(report.rules.forwards) if report.rules else 0),
        ("advertised_services", "Tailscale Services that this node advertises.", len(report.advertised)),
        ("resident_memory_bytes", "The supervisor's resident memory.", process.memory_info().rss),
        ("open_fds", "The supervisor's open file descriptors.", process.num_fds()),
        ("cpu_seconds_total", "CPU time of the supervisor.", sum(process.cpu_times()[:2])),
        ("daemon_restarts_total", "Times that tailscaled was started again.", report.daemon_restarts),
    )
    for name, meaning, value in unlabelled:
        yield _family(name, meaning, (), {(): value})
    for name, field, meaning in _PER_APPLIER:
        by_applier = {(applier,): getattr(tally, field) for applier, tally in sorted(figures.tallies.items())}
        yield _family(f"{name}_total", meaning, ("applier",), by_applier)
    versions = {(report.version, report.daemon_version, __commit__): 1}
    yield _family(
        "build_info", "Our build, and tailscaled's version.", ("version", "tailscale_version", "commit"), versions
    )
    key = {(): report.key_expires} if report.key_expires else {}
    yield _family("key_expiry_timestamp_seconds", "When the node key expires, if it ever does.", (), key)
    expiries = {(each.domain,): each.expires for each in report.certificates if each.expires}
    yield _family("certificate_expiry_timestamp_seconds", "When a served certificate expires.", ("domain",), expiries)
    backends = {(each.service, each.backend): each.up for each in report.backends}
    yield _family("backend_up", "1 while a serve backend takes connections.", ("service", "backend"), backends)
    opened = {(service,): count for service, count in figures.connections.items()}
    yield _family("connections_total", "Connections that a service's rules have forwarded.", ("service",), opened)
    yield _family(
        "forwarded_bytes_total", "Bytes that a service's rules have forwarded.", ("service", "way"), figures.carried
    )
    failed = {(service,): count for service, count in figures.failed_visits.items()}
    yield _family("failed_visits_total", "Visits that were seen to fail.", ("service",), failed)
    troubles = _by_subject((each.topic, each.subject) for each in report.waiting)
    yield _family("troubles", "What keeps this node from being ready.", ("kind", "subject"), troubles)
    notices = _by_subject((each.kind, each.subject) for each in report.notices)
    yield _family("notices", "What needs a person, but is not this node's failure.", ("kind", "subject"), notices)
