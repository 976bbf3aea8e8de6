"""The words of CONTAINERBOOT_SERVE, and the other settings of a sidecar."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from containerboot.base.errors import Fatal
from containerboot.settings.read import parse_settings
from containerboot.settings.serve_rules import parse_serve_rules
from tests.support.strategies import words

KERNEL = {"TS_USERSPACE": "false", "TS_EXTRA_ARGS": "--exit-node=gate"}


@given(words)
def test_a_word_reads_back_as_it_prints(word):
    assert parse_serve_rules([str(word)]) == ((word,), [])


PIECES = "svc funnel http https tcp tls udp app db 80 443 99999 0 : : : = = / /api // :// * ? [ ] ::1 127.0.0.1 . @ , é"


@given(st.lists(st.lists(st.sampled_from(PIECES.split()), min_size=1, max_size=8).map("".join), max_size=3))
def test_any_text_is_understood_or_refused_with_a_spelling_that_is(texts):
    understood, problems = parse_serve_rules(texts)
    assert bool(understood or problems) == bool(texts)
    for problem in problems:
        right = problem.rpartition(". Write it like ")[2].split()
        assert parse_serve_rules(right)[1] == [], problem


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("app", "app:80"),
        ("8080:80", "http:8080=80"),
        ("27015/udp", "udp:27015=27015"),
        ("80=8080", "http:80=8080"),
        ("tcp:5432", "tcp:5432=5432"),
        ("tcp=db:5432", "tcp:5432=db:5432"),
        ("tcp://db:5432", "tcp:5432=db:5432"),
        ("tcp:5432=http://db:5432", "tcp:5432=db:5432"),
        ("tcp:22/ssh=22", "tcp:22=22"),
        ("funnel:8080", "funnel=8080"),
        ("funnel:8080=80", "funnel:https:8443=80"),
        ("funnel:http:80=8080", "funnel=8080"),
        ("funnel=80 /admin=81", "https:8443/admin=81"),
        ("80 81", "https:8443=81"),
        ("80 tcp:443=81", "tcp:8443=81"),
        ("svc:My_App=3000", "svc:wiki=3000"),
        ("svc:game:udp:1=game:1", "udp:1=game:1"),
        ("udp:53=127.0.0.1:5353", "udp:53=5353"),
        ("https-insecure://app:8443", "https+insecure://app:8443"),
        ("/api/*=9000", "/api=api:9000"),
        ("8080,9000", "8080 /api=api:9000"),
        ("70000", "http:80=8080"),
        ("http://me:hush@app:80", "app:3000"),
    ],
)
def test_a_refusal_shows_the_right_spelling(text, right):
    (problem,) = parse_serve_rules(text.split())[1]
    assert problem.startswith("CONTAINERBOOT_SERVE has ") and problem.endswith(f". Write it like {right}")
    assert "hush" not in problem


@pytest.mark.parametrize(
    "typed", ['"8080 /api=api:9000"', " 8080\n/api=API:9000\r", "'8080' /api=http://api:9000 8080"]
)
def test_it_means_the_same_as_people_type_it(typed):
    assert [*map(str, parse_settings({"CONTAINERBOOT_SERVE": typed}).serve_rules)] == ["8080", "/api=api:9000"]


@pytest.mark.parametrize(
    ("env", "said"),
    [
        ({"CONTAINERBOOT_SERVE": "80", "TS_SERVE_CONFIG": "/s"}, "both say what to serve"),
        ({"CONTAINERBOOT_SERVE": "udp:53=dns:53"}, "UDP needs kernel networking"),
        ({"CONTAINERBOOT_KILL_SWITCH": "true", "TS_USERSPACE": "false"}, "needs an exit node"),
        ({"CONTAINERBOOT_KILL_SWITCH": "true", **KERNEL, "TS_USERSPACE": "true"}, "needs kernel networking"),
        ({"CONTAINERBOOT_KILL_SWITCH": "ture", **KERNEL}, "neither true nor false"),
        ({"CONTAINERBOOT_KILL_SWITCH": "on", **KERNEL, "CONTAINERBOOT_BYPASS": "0.0.0.0/0"}, "let everything pass"),
        ({**KERNEL, "CONTAINERBOOT_BYPASS": "10.0.0.300"}, "is not a list of routes"),
        ({**KERNEL, "CONTAINERBOOT_BYPASS": "lan;home"}, "neither a range nor a DNS suffix"),
        ({"CONTAINERBOOT_CERT_DIR": "/c", "CONTAINERBOOT_CERT_OWNER": "postgres"}, "Write it like 999:999"),
        ({"CONTAINERBOOT_LOGOUT": "yes", "TS_INTERNAL_APP": "k8s-operator-ingress-proxy"}, "Pod of the operator's"),
    ],
)
def test_what_cannot_work_is_one_error(env, said):
    with pytest.raises(Fatal) as raised:
        parse_settings(env)
    (problem,) = raised.value.args
    assert said in problem


@pytest.mark.parametrize(
    ("env", "said"),
    [
        ({"TS_SERVE_PORT": "80"}, "You probably meant CONTAINERBOOT_SERVE=PORT"),
        ({"TAILSCALE_SERVE_MODE": "https"}, "You probably meant CONTAINERBOOT_SERVE=PORT"),
        ({"TS_FUNNEL": "true"}, "You probably meant CONTAINERBOOT_SERVE=funnel=PORT"),
        ({"TS_KILL_SWITCH": "true"}, "You probably meant CONTAINERBOOT_KILL_SWITCH"),
        ({"TS_EXTRA_ARGS": "--exit-node=gate"}, "not used by the app's traffic"),
        ({"CONTAINERBOOT_BYPASS": "10.0.0.0/8"}, "no effect on addresses while the kill switch is off"),
    ],
)
def test_what_does_less_than_it_seems_to_is_one_warning(env, said):
    (warning,) = parse_settings(env).warnings
    assert said in warning


@pytest.mark.parametrize(
    "typed", ["10.0.0.0/8,10.9.9.9,home.arpa", '" *.Home.ARPA., 10.0.0.0/8 10.9.9.9/32 .home.arpa"']
)
def test_an_exit_node_turns_the_kill_switch_on_and_its_bypass_takes_ranges_and_suffixes(typed):
    settings = parse_settings({**KERNEL, "CONTAINERBOOT_BYPASS": typed})
    assert (settings.kill_switch.is_asked_for, settings.warnings) == (False, ())
    assert settings.bypass[1:] == (("10.0.0.0/8", "10.9.9.9/32"), ("home.arpa",))
    assert parse_settings({**KERNEL, "CONTAINERBOOT_KILL_SWITCH": "false"}).kill_switch is None
