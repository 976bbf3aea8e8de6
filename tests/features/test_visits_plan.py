"""The pure parts of watching visits: tailscaled's lines, the judge, and the advice."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from containerboot.base.addresses import Endpoint
from containerboot.features.visits.blame import Closed, blame
from containerboot.features.visits.plan import QUIET_LOOKS, QUIET_LOOKS_OF_A_NOTICE, Doubt, Failure
from containerboot.serve.advice import fix_for
from containerboot.tailscale.failed_visits import LONGEST_ERROR, NO_CERTIFICATE, FailedVisit, Stage, parse_line

PROXY = "2026/01/02 03:04:05 http: proxy error: "


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            f"{PROXY}dial tcp 10.0.0.1:80: connect: connection refused",
            (Stage.DIAL, "connection refused", "10.0.0.1", 80),
        ),
        (f"{PROXY}dial tcp [fd00::1]:80: i/o timeout", (Stage.DIAL, "i/o timeout", "fd00::1", 80)),
        (f"{PROXY}dial tcp: lookup app: no such host", (Stage.DIAL, "lookup app: no such host", "app")),
        (f"{PROXY}dial unix /run/a.sock: connect: no such file", (Stage.DIAL, "no such file", "/run/a.sock")),
        (f"{PROXY}read tcp 10.0.0.2:4->10.0.0.1:80: read: reset", (Stage.EXCHANGE, "read: reset", "10.0.0.1", 80)),
        (f"{PROXY}what nobody has thought of\n", (Stage.EXCHANGE, "what nobody has thought of")),
        ("http: TLS handshake error from 100.64.0.1:9: acme: no", (Stage.HANDSHAKE, f"{NO_CERTIFICATE}: acme: no")),
        (
            "Drop: TCP{[fd7a::1]:9 > [fd7a::2]:80} 80 no rules\n",
            (Stage.FILTER, "no rules", "fd7a::2", 80, "[fd7a::1]:9"),
        ),
        (f"{PROXY}readfrom tcp 10.0.0.2:4->10.0.0.1:80: unexpected EOF", None),
        ("http: TLS handshake error from 100.64.0.1:9: EOF", None),
        ("http: TLS handshake error from 100.64.0.1:9: no SNI ServerName", None),
        ("http: TLS handshake error from 100.64.0.1:9: tls: client offered only unsupported versions", None),
        ("Drop: UDP{100.64.0.1:9 > 100.64.0.2:80} 60 no rules matched", None),
        ('[RATELIMIT] format("localbackend: failed to TCP proxy port %v (from %v) to %s: %v")', None),
    ],
)
def test_a_line_gives_where_a_visit_ended_and_why(line, expected):
    assert parse_line(line) == (expected and FailedVisit(*expected))


@given(
    st.sampled_from([PROXY, f"{PROXY}dial tcp ", "Drop: TCP{a > ", "failed to TCP proxy port 1 (from a) to "]),
    st.text(),
)
def test_any_line_gives_one_short_error_or_none(start, rest):
    visit = parse_line(start + rest * 30)
    assert visit is None or (len(visit.error) <= LONGEST_ERROR and "\n" not in visit.error)


def verdicts(looks, place="db:80"):
    """Each look is its failures, its passes, and perhaps whether a probe passes."""
    doubt, seen = Doubt(), []
    for failed, *others in looks:
        doubt.add(Failure("svc:db", place, "refused"), failed)
        doubt.look(*others)
        seen.append("over" if doubt.is_over else "failing" if doubt.is_failing else "")
    return seen


@pytest.mark.parametrize(
    ("looks", "expected"),
    [
        ([(9, 0), (9, 1), (5, 4), (0, 1)], ["", "failing", "failing", "over"]),
        ([(5, 0), (0, 0)], ["", "failing"]),  # They gave up.
        ([(5, 0), (0, 0, True)], ["", "over"]),  # The backend is back, and nobody has come since.
        ([(50, 0), (1, 80)], ["", "over"]),  # A restart.
        ([(9, 0, True)] * 3, ["", "", "failing"]),  # Only a visitor's packets meet the fault.
        ([(9, None)] * 3, ["", "", ""]),
        ([(9, None, False), (9, None, False), (9, None, True)], ["", "failing", "over"]),
        ([(1, 0)] + [(0, 0)] * QUIET_LOOKS, [""] * QUIET_LOOKS + ["over"]),
        ([(3, 0)] + [(0, 0)] * QUIET_LOOKS_OF_A_NOTICE, ["", *["failing"] * (QUIET_LOOKS_OF_A_NOTICE - 1), "over"]),
    ],
)
def test_what_is_a_notice(looks, expected):
    assert verdicts(looks) == expected


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(1, 99), st.sampled_from([None, True, False])), min_size=1))
def test_there_is_no_notice_while_at_least_half_of_the_visits_pass(looks):
    assert "failing" not in verdicts([(failed, failed + more, probe) for failed, more, probe in looks])


@given(st.integers(11, 1500), st.lists(st.integers(1, 3), min_size=1, max_size=4))
def test_a_scan_is_no_notice_and_hides_none(ports, tries_of_each_round):
    scanned, broken = Doubt(), Doubt()
    for tries in tries_of_each_round * 2:
        broken.add(Failure("svc:db", "db:0", "refused"), 20)
        for doubt in (scanned, broken):
            for port in range(1, ports + 1):
                doubt.add(Failure("svc:db", f"db:{port}", "refused"), tries)
            doubt.look(0, False)
        assert not scanned.is_failing
    assert (broken.is_failing, broken.suspect.place) == (True, "db:0")


def test_an_error_is_of_the_backend_whose_connections_end_with_it_and_not_of_a_busy_one():
    busy, first, second = (Endpoint(name, 80) for name in ("busy", "first", "second"))
    closed = [Closed(tick / 100, busy, True) for tick in range(1000)]
    closed += [Closed(at + 0.05, first if at < 6 else second, True) for at in range(1, 10)]
    assert dict(blame([*range(1, 10), 50], sorted(closed))) == {first: 5, second: 4}


def test_the_advice_suits_who_writes_the_config_and_is_none_for_an_unknown_error():
    speaks_tls = r'malformed HTTP response "\x15\x03\x03"'
    assert "https+insecure://" in fix_for(speaks_tls, is_operators=False)
    assert "name its Service's port https" in fix_for(speaks_tls, is_operators=True)
    assert "not the backend" in fix_for("cannot assign requested address", is_operators=False)
    assert fix_for("{what} nobody has thought of", is_operators=False) == ""


@pytest.mark.parametrize(
    "cause", ["connection refused", "no such host", "i/o timeout", "x509: unknown authority", "EOF"]
)
def test_a_missing_certificate_is_never_blamed_on_the_backend(cause):
    def advice(error):
        visit = parse_line(f"http: TLS handshake error from 100.64.0.1:9: {error}: {cause}")
        return fix_for(visit.error, is_operators=True)

    assert "API server" in advice('getting TLS Secret "wiki.example.ts.net"')
    assert "the way to the CA" in advice("acme.GetReg")
