"""Our own Prometheus series, which follow tailscaled's on /metrics.

The text format is written here: prometheus_client brings TLS and an HTTP server with it, which would stay in memory.
"""

from collections.abc import Iterator, Mapping

import psutil

from containerboot.base.converge import Tally
from containerboot.run.report import Report

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
_PER_APPLIER = (
    ("apply", "runs", "Attempts to bring an outside resource up to date."),
    ("apply_failures", "failures", "Attempts that failed."),
    ("apply_seconds", "seconds", "Time spent in attempts."),
    ("repairs", "repairs", "Times that someone else's change was found and undone."),
)


def own_metrics(report: Report, tallies: Mapping[str, Tally]) -> bytes:
    return "".join(_series(report, tallies)).encode(errors="replace")


def _family(name: str, meaning: str, samples: Mapping[str, float], label: str = "") -> str:
    """`samples` are by the label's value."""
    name, kind = f"containerboot_{name}", "counter" if name.endswith("_total") else "gauge"
    lines = [f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n"]
    for text, value in samples.items():
        labels = f'{{{label}="{text.translate(_ESCAPES)}"}}' if label else ""
        lines.append(f"{name}{labels} {float(value)}\n")
    return "".join(lines)


def _series(report: Report, tallies: Mapping[str, Tally]) -> Iterator[str]:
    process = psutil.Process()
    unlabelled = (
        ("healthy", "1 while /healthz is 200.", not report.unhealthy),
        ("ready", "1 while everything configured is in force.", not report.waiting),
        ("waiting", "Things that are not in force.", len(report.waiting)),
        ("forward_rules", "Forwarding rules in force.", len(report.rules.forwards) if report.rules else 0),
        ("advertised_services", "Tailscale Services that this node advertises.", len(report.advertised)),
        ("resident_memory_bytes", "The supervisor's resident memory.", process.memory_info().rss),
        ("open_fds", "The supervisor's open file descriptors.", process.num_fds()),
        ("cpu_seconds_total", "CPU time of the supervisor.", sum(process.cpu_times()[:2])),
        ("daemon_restarts_total", "Times that tailscaled was started again.", report.daemon_restarts),
    )
    for name, meaning, value in unlabelled:
        yield _family(name, meaning, {"": value})
    for name, field, meaning in _PER_APPLIER:
        by_applier = {applier: getattr(tally, field) for applier, tally in sorted(tallies.items())}
        yield _family(f"{name}_total", meaning, by_applier, "applier")
    expiries = {each.domain: each.expires for each in report.certificates if each.expires}
    yield _family("certificate_expiry_timestamp_seconds", "When a shared certificate expires.", expiries, "domain")
