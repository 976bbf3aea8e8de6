"""What troubles and notices put in the log."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from containerboot.base import log
from containerboot.base.troubles import (
    Effect,
    Kind,
    Lack,
    Source,
    Topic,
    Troubles,
    notices_among,
    why_not_ready,
    why_unhealthy,
)
from containerboot.serve.model import ServeConfig
from containerboot.serve.notices import closed_funnels, dead_backends
from containerboot.settings.read import parse_settings
from containerboot.tailscale.notices import other_name
from containerboot.tailscale.tailnet import Grants, Node, Prefs
from tests.support.configs import site


@pytest.fixture
def lines(monkeypatch):
    written = []
    monkeypatch.setattr(log, "_write", lambda level, text, **_: written.append(text))
    return written


def test_a_retry_is_logged_once_whatever_its_words_and_another_trouble_once_for_each(lines):
    troubles = Troubles()
    for reason in "ABABAB":
        troubles.set(Source(Topic.SECRET), f"retry {reason}", gist="behind")
        troubles.set(Source(Topic.SERVE), f"file {reason}")
    assert lines == ["retry A", "file A", "file B"]
    assert [each.reason for each in troubles.current()] == ["retry B", "file B"]
    troubles.set(Source(Topic.SECRET), "")
    troubles.set(Source(Topic.SECRET), "retry C", gist="behind")
    assert lines[3:] == ["No longer in trouble: secret", "retry C"]


def test_a_notice_that_passes_in_time_is_never_given(lines):
    troubles = Troubles()
    troubles.notice(Kind.NAME, {"": "passing"}, 60)
    assert troubles.current() == []
    troubles.notice(Kind.NAME, {}, 60)
    assert (troubles.current(), lines) == ([], [])


def reasons(troubles):
    return [trouble.reason for trouble in troubles]


def test_each_effect_shows_where_it_should_and_is_logged_once(lines):
    troubles = Troubles()
    troubles.derive(lambda: [Lack(Topic.ROUTE, "no exit node", Effect.UNHEALTHY)])
    for number in range(2):
        troubles.set(Source(Topic.DNS, effect=Effect.LOGGED), "only logged")
        troubles.notice(Kind.DNS, {"": f"notice {number}"})
        troubles.set(Source(Topic.DNS), "failed")
        troubles.log_lasting_lacks(0)
    assert lines == ["only logged", "notice 0", "failed", "Not ready: no exit node."]
    assert reasons(notices_among(troubles.current())) == ["notice 1"]
    assert reasons(why_not_ready(troubles.current())) == ["failed", "no exit node"]
    assert why_unhealthy(troubles.current()) == "no exit node"


def test_a_lack_that_a_failure_explains_is_not_said_twice_but_still_fails_health(lines):
    troubles = Troubles()
    troubles.derive(lambda: [Lack(Topic.FIREWALL, "no rules yet", Effect.UNHEALTHY)])
    troubles.set(Source(Topic.FIREWALL), "the lock is held")
    troubles.log_lasting_lacks(0)
    assert reasons(why_not_ready(troubles.current())) == lines == ["the lock is held"]
    assert why_unhealthy(troubles.current()) == "no rules yet"


def test_the_troubles_of_a_tailscaled_end_with_it_and_its_notices_stay(lines):
    troubles = Troubles()
    of_first = troubles.of_next_daemon()
    of_first.set(Source(Topic.SERVE), "refused")
    of_first.notice(Kind.AUTH_KEY, {"": "spent"})
    assert reasons(troubles.current()) == ["spent", "refused"]
    troubles.of_next_daemon()
    assert reasons(troubles.current()) == ["spent"]


def test_a_change_to_a_long_list_is_a_short_line(lines):
    before = {f"svc:{number}" for number in range(1000)}
    log.change("Now", "No longer", before, before - {"svc:7"} | {f"new{number}" for number in range(7)})
    assert lines == ["Now new0, new1, new2, new3, new4 and 2 more", "No longer svc:7"]


@pytest.mark.parametrize(
    ("asked", "machine", "named", "is_noticed"),
    [
        ("App", "", "app", False),
        ("my.app.local", "", "my-app", False),
        ("app", "", "app-1", True),
        ("app", "", "shop", True),
        ("", "app", "app-12", True),
        ("", "3f2a9c", "shop", False),
    ],
)
def test_a_name_is_compared_as_the_control_server_spells_it(asked, machine, named, is_noticed):
    assert bool(other_name(Prefs(hostname=asked), Node("", f"{named}.x.ts.net.", ()), machine)) == is_noticed


@given(st.integers(1, 65535) | st.integers(900, 1100))
def test_funnel_is_noticed_on_exactly_the_ports_that_are_not_allowed(port):
    standing = Grants(may_funnel=True, funnel_ports="443,990-1010")
    noticed = closed_funnels(ServeConfig({"AllowFunnel": {f"a:{port}": True, "b:1": False}}), standing)
    assert bool(noticed) != (port == 443 or 990 <= port <= 1010)


def test_a_password_in_a_backends_url_is_never_shown():
    config = ServeConfig(site("me:hush@10.0.0.1"))
    (reason,) = dead_backends(
        config, {route.backend: "refused" for route in config.routes()}, parse_settings({})
    ).values()
    assert "'http://10.0.0.1:8080/'" in reason


def test_a_site_with_several_dead_backends_is_one_notice_that_names_them():
    config = ServeConfig({"Web": {"a:443": {"Handlers": {f"/{name}": {"Proxy": name} for name in ("x", "y", "z")}}}})
    (reason,) = dead_backends(config, {"x": "refused", "y": "", "z": "refused"}, parse_settings({})).values()
    assert ("'x'" in reason, "'y'" in reason, "'z'" in reason) == (True, False, True)


@pytest.mark.parametrize(
    ("backend", "env", "is_named"),
    [
        *((each, {}, True) for each in ("8080", "http://127.0.0.1:80", "localhost:80", "https+insecure://[::1]:443")),
        *((each, {}, False) for each in ("http://web:80", "localhost.example:80", "unix:/run/app.sock")),
        ("8080", {"KUBERNETES_SERVICE_HOST": "10.43.0.1"}, False),
    ],
)
def test_a_dead_network_is_named_only_for_an_app_that_shares_ours_under_docker(backend, env, is_named):
    config = ServeConfig({"Web": {"a:443": {"Handlers": {"/": {"Proxy": backend}}}}})
    (reason,) = dead_backends(config, {backend: "refused"}, parse_settings(env)).values()
    assert ("dead network" in reason) == is_named


def test_a_funnel_site_with_no_backend_is_public_too():
    sites = {host: {"Handlers": {"/": {"Path": "/srv"}}} for host in ("a:443", "a:8443")}
    assert ServeConfig({"Web": sites, "AllowFunnel": {"a:443": True, "a:8443": False}}).public() == ["a:443"]


@given(st.text("ab1%!@:", min_size=1), st.sampled_from(["https", "socks5", "https+insecure"]))
def test_a_password_in_a_url_is_hidden_and_a_port_is_not(password, scheme):
    url = f"{scheme}://ann:{password}@host:8443/a@b"
    assert log.clean(f"at {url}, http://b:80 or c@d") == f"at {scheme}://ann:<hidden>@host:8443/a@b, http://b:80 or c@d"
