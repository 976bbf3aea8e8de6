"""`containerbootctl status`."""

import time
from collections.abc import Iterator

import click
import msgspec
import psutil
from msgspec import Struct

from containerboot.base.errors import Transient
from containerboot.commands.output import BAD, DOUBTFUL, GOOD, print_json, print_row, print_rows
from containerboot.commands.running import fetch_report
from containerboot.forward.counters import packet_counts
from containerboot.run.report import Report
from containerboot.serve.schedule import Certificate

NOT_RUNNING = 3
MOST_ROWS = 8


class ForwardRow(Struct):
    name: str
    match: str
    backend: str
    packets: int | None  # NAT rules see the first packet of each connection.


class ProcessRow(Struct):
    name: str
    pid: int
    memory_bytes: int
    cpu_seconds: float
    descriptors: int


def run(*, as_json: bool, everything: bool) -> int:
    try:
        report = fetch_report()
    except Transient as error:
        if as_json:
            print_json({"ready": False, "error": str(error)})
        else:
            click.echo(str(error), err=True)
        return NOT_RUNNING
    forwards, processes = _forwards(report), list(_processes(report))
    if as_json:
        fields = msgspec.structs.asdict(report)
        del fields["rules"]
        print_json({"ready": not report.waiting, **fields, "forwards": forwards, "processes": processes})
    else:
        _print(report, forwards, processes, None if everything else MOST_ROWS)
    return 1 if report.waiting else 0


def _forwards(report: Report) -> list[ForwardRow]:
    if not (report.rules and report.rules.forwards):
        return []
    counts = packet_counts(report.firewall, report.rules)
    return [
        ForwardRow(rule.name, rule.match, rule.backend, count)
        for rule, count in zip(report.rules.forwards, counts, strict=True)
    ]


def _processes(report: Report) -> Iterator[ProcessRow]:
    for name, pid in (("containerboot", report.pid), ("tailscaled", report.daemon_pid)):
        try:
            if pid:
                process = psutil.Process(pid)
                yield ProcessRow(name, pid, process.memory_info().rss, sum(process.cpu_times()[:2]), process.num_fds())
        except psutil.Error:
            continue


def _print(report: Report, forwards: list[ForwardRow], processes: list[ProcessRow], most: int | None) -> None:
    now = time.time()
    verdict, colour = (
        ("unhealthy", BAD) if report.unhealthy else ("not ready", DOUBTFUL) if report.waiting else ("ready", GOOD)
    )
    print_row("Status", f"{verdict}, up {_span(now - report.started)}, containerboot {report.version}", colour)
    print_rows("Waiting", [f"for {_span(now - each.since)}: {each.reason}" for each in report.waiting], DOUBTFUL, most)
    node = report.node
    print_row("Node", f"{node.fqdn.rstrip('.')}  {'  '.join(node.addresses)}  ID {node.id}" if node else report.state)
    print_row("Mode", report.mode)
    if report.firewall:
        print_row("Firewall", f"{report.firewall}, {report.repairs} repairs")
    print_rows("Routes", report.routes, most=most)
    print_rows("Forwards", [_forward_line(row) for row in forwards], most=most)
    print_rows("Serving", [f"{what} -> {backend}" for what, backend in report.served], most=most)
    print_rows(
        "Services",
        [_service_line(report, name) for name in sorted({*report.served_services, *report.advertised})],
        most=most,
    )
    print_rows("Certificates", [_certificate_line(each, now) for each in report.certificates], most=most)
    if report.secret_name:
        print_row(
            "Secret",
            f"{report.secret_name}: {report.secret_state}",
            DOUBTFUL if report.secret_state == "behind" else None,
        )
    print_rows("Processes", [_process_line(row, report) for row in processes])


def _forward_line(row: ForwardRow) -> str:
    counted = "no counter" if row.packets is None else f"{row.packets} opening packets"
    return f"{row.name}: {row.match} -> {row.backend}, {counted}"


def _service_line(report: Report, name: str) -> str:
    served = "served, " if name in report.served_services else ""
    return f"{name}: {served}{'advertised' if name in report.advertised else 'not advertised'}"


def _certificate_line(certificate: Certificate, now: float) -> str:
    state = "not obtained yet"
    if certificate.expires:
        state = f"valid until {time.strftime('%Y-%m-%d', time.gmtime(certificate.expires))}"
    failures = f", {certificate.failures} failures" if certificate.failures else ""
    return f"{certificate.domain}: {state}{failures}, next check in {_span(certificate.next_attempt - now)}"


def _process_line(row: ProcessRow, report: Report) -> str:
    restarts = f", {report.daemon_restarts} restarts" if row.name == "tailscaled" else ""
    figures = f"{row.memory_bytes / 2**20:.0f} MiB, {row.cpu_seconds:.1f} s CPU, {row.descriptors} descriptors"
    return f"{row.name}: pid {row.pid}, {figures}{restarts}"


def _span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
