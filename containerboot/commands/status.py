"""`containerbootctl status`."""

import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import click
import msgspec
import psutil
from msgspec import Struct

from containerboot.base.addresses import FAMILIES, family
from containerboot.base.errors import Transient
from containerboot.base.troubles import Kind
from containerboot.commands.output import BAD, DOUBTFUL, GOOD, print_extras, print_json, print_rows, span
from containerboot.commands.running import fetch_report
from containerboot.features.certificates.schedule import Certificate
from containerboot.forward.legacy_counters import ChainCounts
from containerboot.forward.netfilter import Nftables
from containerboot.forward.ruleset import Ruleset
from containerboot.forward.syntax import iptables_chain
from containerboot.run.report import Depth, Report
from containerboot.tailscale.notices import WARNING_SECONDS

NOT_RUNNING = 3
MOST_ROWS = 8
PUBLIC = "PUBLIC (Funnel)"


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


def run(*, as_json: bool, everything: bool, legacy_counts: ChainCounts) -> int:
    try:
        report = fetch_report(Depth.ALL)
    except Transient as error:
        if as_json:
            print_json({"ready": False, "error": str(error)})
        else:
            click.echo(str(error), err=True)
        return NOT_RUNNING
    forwards = _forwards(report, legacy_counts)
    processes = list(_processes(report))
    if as_json:
        fields = msgspec.structs.asdict(report)
        del fields["rules"], fields["small_mtu"]
        print_json({"ready": not report.waiting, **fields, "forwards": forwards, "processes": processes})
    else:
        _print(report, forwards, processes, None if everything else MOST_ROWS)
    return 1 if report.waiting else 0


def _forwards(report: Report, legacy_counts: ChainCounts) -> list[ForwardRow]:
    if not (report.rules and report.rules.forwards):
        return []
    counts = packet_counts(report.firewall, report.rules, legacy_counts)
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
    """Print the report. Lines always wrap, since `kubectl exec` has no terminal unless it is asked for one."""
    now = time.time()
    node = report.node
    rows = partial(print_rows, wrap=True)

    def listed(label: str, lines: Iterable[_Line]) -> None:
        """Print the lines of one row. Those that show a fault come first, and are never cut."""
        ordered = sorted(lines, key=lambda line: not line.stands_out)
        count = len(ordered) if most is None else max(most, sum(line.stands_out for line in ordered))
        rest = [f"and {len(ordered) - count} more (--all lists them)"] if len(ordered) > count else []
        rows(label, [line.text for line in ordered[:count]] + rest)

    verdict, colour = (
        ("unhealthy", BAD) if report.unhealthy else ("not ready", DOUBTFUL) if report.waiting else ("ready", GOOD)
    )
    noticed = f" with {len(report.notices)} {'notices' if report.notices[1:] else 'notice'}" if report.notices else ""
    rows("Status", [f"{verdict}{noticed}, up {span(now - report.started)}, containerboot {report.version}"], colour)
    rows("Log in at", [report.login_url] if report.login_url else [], BAD)
    rows("Waiting", [f"for {span(now - each.since)}: {each.reason}" for each in report.waiting], DOUBTFUL)
    rows("Notices", [each.reason for each in report.notices], DOUBTFUL)
    rows("Node", [f"{node.fqdn.rstrip('.')}  {'  '.join(node.addresses)}  ID {node.id}" if node else report.state])
    rows("Mode", [report.mode])
    print_extras(report.extras, wrap=True)
    rows("Runtime", [report.daemon_runtime] if report.daemon_runtime else [])
    rows("UDP buffer", [f"{report.receive_buffer_bytes // 1024} KiB"] if report.receive_buffer_bytes else [])
    rows("Firewall", [f"{report.firewall}, {report.repairs} repairs"] if report.firewall else [])
    unapproved = {each.subject for each in report.notices if each.kind in (Kind.ROUTE_APPROVAL, Kind.SERVICE_APPROVAL)}
    listed("Routes", (_marked(route, {"not confirmed": route in unapproved}) for route in report.routes))
    listed("Forwards", map(_forward_line, forwards))
    listed("Serving", _serving_lines(report))
    listed("Services", _service_lines(report, unapproved))
    listed("Certificates", (_certificate_line(each, now) for each in report.certificates))
    if report.secret_name:
        rows(
            "Secret",
            [f"{report.secret_name}: {report.secret_state}"],
            DOUBTFUL if report.secret_state == "behind" else None,
        )
    rows("Processes", [_process_line(row, report) for row in processes])


class _Line(NamedTuple):
    text: str
    stands_out: bool = False


def _marked(text: str, marks: dict[str, bool]) -> _Line:
    """Add each mark that holds, which makes the line stand out."""
    return _Line(", ".join([text, *(mark for mark, holds in marks.items() if holds)]), any(marks.values()))


def _forward_line(row: ForwardRow) -> _Line:
    counted = "no counter" if row.packets is None else f"{row.packets} opening packets"
    return _Line(f"{row.name}: {row.match} -> {row.backend}, {counted}")


def _serving_lines(report: Report) -> Iterator[_Line]:
    down = {each.backend for each in report.backends if not each.up}
    public = set(report.public)
    for what, backend in report.served:
        yield _marked(f"{what} -> {backend}", {PUBLIC: what in public, "down": backend in down})
    yield from (_marked(site, {PUBLIC: True}) for site in sorted(public - {what for what, _ in report.served}))


def _service_lines(report: Report, unapproved: set[str]) -> Iterator[_Line]:
    served = set(report.served_services)
    advertised = set(report.advertised)
    for name in sorted(served | advertised):
        states = ", ".join(state for state, names in (("served", served), ("advertised", advertised)) if name in names)
        faults = {"not advertised": name not in advertised, "not approved": name in unapproved}
        yield _marked(f"{name}: {states}", faults)


def _certificate_line(certificate: Certificate, now: float) -> _Line:
    expires = certificate.expires
    state = "not obtained yet"
    if expires:
        state = f"valid until {time.strftime('%Y-%m-%d', time.gmtime(expires))}"
    failures = f", {certificate.failures} failures" if certificate.failures else ""
    check = f", next check in {span(certificate.next_attempt - now)}" if certificate.next_attempt else ""
    is_sound = expires and expires - now > WARNING_SECONDS and not failures
    return _Line(f"{certificate.domain}: {state}{failures}{check}", not is_sound)


def _process_line(row: ProcessRow, report: Report) -> str:
    restarts = f", {report.daemon_restarts} restarts" if row.name == "tailscaled" else ""
    figures = f"{row.memory_bytes / 2**20:.0f} MiB, {row.cpu_seconds:.1f} s CPU, {row.descriptors} descriptors"
    return f"{row.name}: pid {row.pid}, {figures}{restarts}"


def packet_counts(backend: str, rules: Ruleset, legacy: ChainCounts) -> list[int | None]:
    """Return each forward's count of packets, or None where the kernel cannot be read or has other rules."""
    sizes = {each: sum(family(rule.to) == each for rule in rules.forwards) for each in FAMILIES}
    if backend == Nftables.name:
        try:
            counts = Nftables().packet_counts(rules.tunnel)
        except Transient:
            counts = {}
    else:
        chain = iptables_chain("PREROUTING", rules.tunnel)
        counts = {each: legacy.get((each, chain), [])[rules.spares_own_ports(each) :] for each in FAMILIES}
    by_family = {each: _if_complete(counts.get(each, []), size) for each, size in sizes.items()}
    return [next(by_family[family(rule.to)]) for rule in rules.forwards]


def _if_complete(counts: list[int], size: int) -> Iterator[int | None]:
    return iter(counts) if len(counts) == size else iter([None] * size)
