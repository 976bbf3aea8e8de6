"""Our own Prometheus series, which follow tailscaled's on /metrics."""

from collections.abc import Iterable, Iterator, Mapping

import psutil
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from containerboot.base.converge import Tally
from containerboot.run.report import Report

_PER_APPLIER = (
    ("apply", "runs", "Attempts to bring an outside resource up to date."),
    ("apply_failures", "failures", "Attempts that failed."),
    ("apply_seconds", "seconds", "Time spent in attempts."),
    ("repairs", "repairs", "Times that someone else's change was found and undone."),
)


class _Fixed(Collector):
    def __init__(self, series: Iterable[Metric]) -> None:
        self._series = series

    def collect(self) -> Iterable[Metric]:
        return self._series


def own_metrics(report: Report, tallies: Mapping[str, Tally]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Fixed(list(_series(report, tallies))))
    return generate_latest(registry)


def _series(report: Report, tallies: Mapping[str, Tally]) -> Iterator[Metric]:
    process = psutil.Process()
    gauges = (
        ("healthy", "1 while /healthz is 200.", not report.unhealthy),
        ("ready", "1 while everything configured is in force.", not report.waiting),
        ("waiting", "Things that are not in force.", len(report.waiting)),
        ("forward_rules", "Forwarding rules in force.", len(report.rules.forwards) if report.rules else 0),
        ("advertised_services", "Tailscale Services that this node advertises.", len(report.advertised)),
        ("resident_memory_bytes", "The supervisor's resident memory.", process.memory_info().rss),
        ("open_fds", "The supervisor's open file descriptors.", process.num_fds()),
    )
    for name, meaning, value in gauges:
        yield GaugeMetricFamily(f"containerboot_{name}", meaning, value)
    yield CounterMetricFamily("containerboot_cpu_seconds", "CPU time of the supervisor.", sum(process.cpu_times()[:2]))
    yield CounterMetricFamily(
        "containerboot_daemon_restarts", "Times that tailscaled was started again.", report.daemon_restarts
    )
    for name, field, meaning in _PER_APPLIER:
        counter = CounterMetricFamily(f"containerboot_{name}", meaning, labels=["applier"])
        for applier, tally in sorted(tallies.items()):
            counter.add_metric([applier], getattr(tally, field))
        yield counter
    expiry = GaugeMetricFamily(
        "containerboot_certificate_expiry_timestamp_seconds", "When a shared certificate expires.", labels=["domain"]
    )
    for certificate in report.certificates:
        if certificate.expires:
            expiry.add_metric([certificate.domain], certificate.expires)
    yield expiry
