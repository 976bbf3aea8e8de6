"""The environment to Settings, or to every problem with it."""

import ipaddress
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from containerboot.base.addresses import Endpoint, parse_address, parse_endpoint, parse_routes
from containerboot.base.errors import Fatal
from containerboot.forward.families import forwarding_needs
from containerboot.settings.conflicts import VIA_INGRESS
from containerboot.settings.flags import KNOWN_FLAGS, parse_flags, parse_help
from containerboot.settings.model import describe_mode
from containerboot.settings.read import VARIABLES, parse_settings
from containerboot.settings.values import parse_duration, parse_rules
from containerboot.tailscale.argv import cli_argv, daemon_argv, plan_prefs
from tests.support.strategies import addresses

KERNEL = {"TS_USERSPACE": "false"}
KUBERNETES = {"KUBERNETES_SERVICE_HOST": "10.43.0.1"}
CONFIG = {"TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR": "/etc/tsconfig"}


def settings(**env):
    return parse_settings(env)


def problems(**env):
    with pytest.raises(Fatal) as caught:
        parse_settings(env)
    return caught.value.args


def test_quotes_left_by_a_compose_list_mean_nothing():
    plain = "--advertise-tags=tag:a --ssh"
    for typed in (f'"{plain}"', f"'{plain}'", '--advertise-tags="tag:a" --ssh', '"--advertise-tags=tag:a" "--ssh"'):
        assert settings(TS_EXTRA_ARGS=typed) == settings(TS_EXTRA_ARGS=plain)


def test_a_switch_takes_no_separate_value_but_other_flags_do():
    assert "Write --accept-routes=true" in problems(TS_EXTRA_ARGS="--accept-routes true")[0]
    assert settings(TS_EXTRA_ARGS="--advertise-tags tag:a -ssh").login.flags["advertise-tags"] == "tag:a"


def test_a_flag_that_only_set_knows_goes_to_set():
    plan = plan_prefs(settings(TS_EXTRA_ARGS="--auto-update").login, {})
    assert plan.after_up == {"auto-update": "true"}
    assert "auto-update" not in plan.up


def test_a_flag_given_twice_is_passed_once_and_gets_the_forwarding_check():
    both = settings(**KERNEL, TS_ROUTES="10.0.0.0/24", TS_EXTRA_ARGS="--advertise-routes=fd00::/64")
    assert cli_argv(both, "up", both.login.flags)[3:] == ["--accept-dns=false", "--advertise-routes=fd00::/64"]
    assert "'fd00::/64' from TS_EXTRA_ARGS wins over '10.0.0.0/24' from TS_ROUTES" in both.warnings[0]
    assert forwarding_needs(both).keys() == {6}


def test_routes_may_have_spaces_and_a_last_comma_and_empty_is_not_unset():
    assert settings(TS_ROUTES="10.0.0.0/24, 10.0.1.0/24,").login.routes == ("10.0.0.0/24", "10.0.1.0/24")
    assert settings(TS_ROUTES="").login.flags["advertise-routes"] == ""
    assert "advertise-routes" not in settings().login.flags


def test_a_route_with_host_bits_gets_the_right_one_suggested():
    assert "Write 10.0.0.0/24" in problems(TS_ROUTES="10.0.0.7/24")[0]
    assert "Write 10.0.0.7/32" in problems(TS_EXTRA_ARGS="--advertise-routes=10.0.0.7")[0]


def test_booleans_are_read_as_meant_and_a_difference_from_upstream_is_said():
    typed = settings(TS_USERSPACE="no", TS_AUTH_ONCE=" true", TS_ACCEPT_DNS="On", TS_ENABLE_METRICS="off")
    assert (typed.userspace, typed.login.once, typed.login.flags["accept-dns"]) == (False, True, "true")
    assert sorted(warning.partition("=")[0] for warning in typed.warnings) == [
        "TS_ACCEPT_DNS",
        "TS_AUTH_ONCE",
        "TS_USERSPACE",
    ]


@pytest.mark.parametrize(
    ("typed", "host"),
    [(":9002", "::"), ("localhost:9002", "127.0.0.1"), ("[::1]:9002", "::1"), ("fd00:42::8:9002", "fd00:42::8")],
)
def test_listen_addresses(typed, host):
    assert settings(TS_ENABLE_METRICS="1", TS_LOCAL_ADDR_PORT=typed).local_listener == Endpoint(host, 9002)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("TS_ACCEPT_ROUTES", "TS_EXTRA_ARGS=--accept-routes"),
        ("TS_LOGIN_SERVER", "TS_EXTRA_ARGS=--login-server="),
        ("TS_HOSTNME", "TS_HOSTNAME"),
        ("ts_hostname", "TS_HOSTNAME"),
        ("TAILSCALE_AUTHKEY", "TS_AUTHKEY"),
        ("TS_ADVERTISE_ROUTES", "TS_ROUTES"),
    ],
)
def test_a_near_miss_is_named_and_not_acted_on(name, meant):
    typed = settings(**{name: "true"})
    assert f"meant {meant}" in typed.warnings[0]
    assert typed._replace(warnings=()) == settings()


def test_variables_of_tailscaled_and_the_operator_draw_no_warning():
    names = (
        "TS_DEBUG_ACME_FORCE_RENEWAL TS_DEBUG_MTU TS_STATE TS_EGRESS_SERVICES_CONFIG_PATH TS_INTERNAL_APP TS_LOGS_DIR"
    )
    names += " TS_PERMIT_CERT_UID TS_DISABLE_UPNP TS_LOG_VERBOSITY TS_WEB_AB12C_SERVICE_HOST TS_HOST_ENV PORT"
    assert settings(**dict.fromkeys(names.split(), "1")).warnings == ()


def test_a_path_in_place_of_a_key_is_refused():
    assert re.search("file:.*TS_AUTHKEY_FILE", problems(TS_AUTHKEY="/run/secrets/key")[0])


def test_a_key_is_kept_untouched_and_never_shown():
    key = "tskey-client-x?ephemeral=false"
    tags = "--advertise-tags=tag:a"
    for typed in (settings(TS_AUTHKEY=key, TS_EXTRA_ARGS=tags), settings(TS_EXTRA_ARGS=f"--auth-key={key} {tags}")):
        assert typed.login.credentials["auth-key"].given.value == key
        assert "tskey" not in repr(typed)
    for extra in (f"--ssh {key}", f"--authkey={key}&hush", f"--auth-kye={key}", f"--auth-kye {key}"):
        assert not re.search("tskey|hush", " ".join(problems(TS_EXTRA_ARGS=extra)))


@pytest.mark.parametrize(
    ("env", "named"),
    [
        ({"TS_DEST_IP": "10.0.0.1"}, "TS_DEST_IP needs kernel networking"),
        ({"TS_EXPERIMENTAL_DEST_DNS_NAME": "db"}, "TS_USERSPACE=false"),
        ({"TS_TAILNET_TARGET_IP": "100.64.0.1"}, "TS_USERSPACE=false"),
        ({"TS_TAILNET_TARGET_FQDN": "db.ts.net"}, "TS_USERSPACE=false"),
        ({"TS_DEST_IP": "10.0.0.1", "TS_USERSPACE": "flase"}, "TS_USERSPACE='flase' counts as true"),
        (KERNEL | {"TS_DEST_IP": "db.example"}, "put a name in TS_EXPERIMENTAL_DEST_DNS_NAME"),
        (KERNEL | {"TS_DEST_IP": "fe80::1%eth0 -j DROP"}, "is not an IP address"),
        (KERNEL | {"TS_DEST_IP": "10.0.0.1", "TS_EXPERIMENTAL_DEST_DNS_NAME": "db"}, "both name the target"),
        (KERNEL | {"TS_TAILNET_TARGET_IP": "100.64.0.1", "TS_TAILNET_TARGET_FQDN": "db"}, "both name the target"),
        (KERNEL | {"TS_TAILNET_TARGET_FQDN": "https://db"}, "is not a DNS name"),
        (KERNEL | {"TS_DEST_IP": "10.0.0.1", "TS_TAILSCALED_EXTRA_ARGS": "--tun=a;b"}, "cannot go in a firewall rule"),
        (KERNEL | {VIA_INGRESS: "true", "TS_SERVE_CONFIG": "/a"}, "needs POD_IP"),
        (KERNEL | {"TS_EGRESS_PROXIES_CONFIG_PATH": "/a"}, "Kubernetes Pod"),
        (
            KERNEL | KUBERNETES | {"TS_INGRESS_PROXIES_CONFIG_PATH": "/a", "TS_KUBE_SECRET": ""},
            "Name one in TS_KUBE_SECRET",
        ),
        (KUBERNETES | {"TS_KUBE_SECRET": "$(POD_NAME)"}, "Define POD_NAME before it"),
        ({"TS_ID_TOKEN": "a"}, "needs TS_CLIENT_ID"),
        ({"TS_AUDIENCE": "a"}, "needs TS_CLIENT_ID"),
        ({"TS_CLIENT_ID": "a", "TS_CLIENT_SECRET": "a", "TS_AUDIENCE": "a"}, "two ways to log in"),
        ({"TS_AUTHKEY_FILE": "/a", "TS_CLIENT_SECRET_FILE": "/b"}, "two ways to log in"),
        ({"TS_AUTHKEY_FILE": "tskey-auth-a"}, "holds a key, not a path"),
        ({"TS_CLIENT_ID": "a"}, "TS_CLIENT_ID cannot log in alone"),
        ({"TS_AUTHKEY": "tskey-client-a"}, "TS_AUTHKEY holds an OAuth secret, which can only log in a tagged node"),
        ({"TS_CLIENT_ID": "a", "TS_AUDIENCE": "a"}, "Add --advertise-tags=tag:NAME"),
        ({"TS_HOSTNAME": "my_app"}, "TS_HOSTNAME='my_app' is not a host name"),
        ({"TS_HOSTNAME": "My App"}, "such as my-app"),
        ({"TS_HOSTNAME": "${NAME}"}, "was not filled in"),
        ({"TS_HOSTNAME": "a", "TS_EXTRA_ARGS": "--hostname=a_b"}, "--hostname='a_b' in TS_EXTRA_ARGS is not"),
        ({"TS_ROUTES": "0.0.0.0/0"}, "TS_ROUTES='0.0.0.0/0' offers an exit node for one family only"),
        ({"TS_ROUTES": "0.0.0.0/0,::/0", "TS_EXTRA_ARGS": "--exit-node=a"}, "while TS_ROUTES offers one"),
        ({"TS_EXTRA_ARGS": "--exit-node-allow-lan-access"}, "in TS_EXTRA_ARGS needs --exit-node"),
        ({"TS_EXTRA_ARGS": "--advertise-tags=tag:my_app"}, "'tag:my_app', which is no tag"),
        ({"TS_EXTRA_ARGS": "--login-server=headscale.example"}, "Begin it with https://"),
        ({"TS_STATE_DIR": "/caf\udce9"}, "TS_STATE_DIR is not UTF-8"),
        ({"TS_EXTRA_ARGS": "--acept-routes"}, "Write --accept-routes"),
        ({"TS_EXTRA_ARGS": "--hostname"}, "with no value"),
        ({"TS_ENABLE_METRICS": "true", "TS_LOCAL_ADDR_PORT": "9002"}, "TS_LOCAL_ADDR_PORT='9002'"),
        (KUBERNETES | {"POD_IPS": "", "TS_EGRESS_PROXIES_CONFIG_PATH": "/a"}, "one or two"),
        ({"TS_SOCKET": "/" + "a" * 200}, "Shorten it"),
    ],
)
def test_an_invalid_setting_gets_one_message(env, named):
    (problem,) = problems(**env)
    assert named in problem


def test_combinations_that_upstream_accepts_are_accepted():
    assert settings(**CONFIG, TS_EXTRA_ARGS="--accept-dns=false", TS_LOCAL_ADDR_PORT="unused").config_dir
    assert settings(**KERNEL, TS_DEST_IP="10.0.0.1", TS_TAILNET_TARGET_IP="100.64.0.1", TS_SERVE_CONFIG="/a").has_rules
    assert settings(TS_EXTRA_ARGS="--authkey --accept-dns --").login.flags == {"accept-dns": "true"}
    federated = settings(TS_ID_TOKEN="a", TS_EXTRA_ARGS="--client-id=a --advertise-tags=tag:a")
    assert federated.login.credentials.keys() == {"id-token"}


@pytest.mark.parametrize(
    ("env", "arguments"),
    [
        ({}, "--state=mem: --statedir=/tmp --tun=userspace-networking"),
        (KERNEL | {"TS_STATE_DIR": "/s"}, "--statedir=/s"),
        (KERNEL | KUBERNETES, "--state=kube:tailscale --statedir=/tmp"),
        (KERNEL | KUBERNETES | {"TS_KUBE_SECRET": "", "TS_STATE_DIR": "/s"}, "--statedir=/s"),
        (
            KERNEL | {"TS_STATE_DIR": "/s", "TS_SOCKS5_SERVER": ":1", "TS_OUTBOUND_HTTP_PROXY_LISTEN": ":2"},
            "--statedir=/s --socks5-server=:1 --outbound-http-proxy-listen=:2",
        ),
        (KERNEL | {"TS_STATE_DIR": "/s", "TS_DEBUG_ADDR_PORT": "[::1]:9"}, "--statedir=/s --debug=[::1]:9"),
    ],
)
def test_the_daemons_command_line(env, arguments):
    assert " ".join(daemon_argv(settings(**env), "")) == f"tailscaled --socket=/tmp/tailscaled.sock {arguments}"


_values = st.text(max_size=20) | st.sampled_from(
    ["true", "no", "10.0.0.1", "::1", ":1", "1s", "10.0.0.0/8", "--ssh", "'"]
)


@given(st.dictionaries(st.sampled_from(VARIABLES) | st.text(max_size=8).map("TS_{}".format), _values, max_size=6))
def test_any_environment_gives_settings_or_messages_that_name_a_variable(env):
    try:
        parsed = parse_settings(env)
    except Fatal as error:
        assert all(any(name in problem for name in VARIABLES) for problem in error.args)
    else:
        assert describe_mode(parsed)
        assert daemon_argv(parsed, "")[0] == "tailscaled"
        assert plan_prefs(parsed.login, {}).up["accept-dns"] in ("true", "false")


@given(st.text(max_size=30) | st.from_regex(r"[0-9a-f:./\[\], %smh]{0,24}", fullmatch=True))
def test_value_parsers_fail_only_with_their_own_message(text):
    for parse in (parse_address, parse_endpoint, parse_routes, parse_duration, parse_rules):
        try:
            parse(text)
        except ValueError as error:
            assert str(error).startswith(("is ", "has "))
    assert all(isinstance(name, str) for name in parse_help(text, text))


@given(addresses, st.integers(0, 65535))
def test_addresses_and_endpoints_read_back_as_they_print(address, port):
    assert parse_address(ipaddress.ip_address(address).exploded.upper()) == address
    assert parse_endpoint(str(Endpoint(address, port))) == (address, port)


@given(st.integers(0, 99), st.integers(0, 99), st.integers(0, 999))
def test_durations_add_up(hours, minutes, milliseconds):
    expected = hours * 3600 + minutes * 60 + milliseconds / 1000
    assert parse_duration(f"{hours}h{minutes}m{milliseconds}ms") == pytest.approx(expected)


_flags = st.lists(st.sampled_from(sorted(KNOWN_FLAGS)), unique=True, max_size=6).map(
    lambda names: {name: "true" if KNOWN_FLAGS[name].boolean else "x" for name in names}
)


@given(_flags, st.data())
def test_each_spelling_of_a_flag_means_the_same(flags, data):
    words = []
    for name, value in flags.items():
        short = [f"--{name}"] if KNOWN_FLAGS[name].boolean else [f"--{name}", value]
        words += data.draw(st.sampled_from([short, [f"-{name}={value}"], [f"--{name}={value}"]]))
    assert parse_flags(tuple(words), KNOWN_FLAGS) == (list(flags.items()), [])


@given(_flags, _flags)
def test_a_start_undoes_exactly_what_the_last_one_set_and_this_one_does_not(before, now):
    login = settings().login
    recorded = plan_prefs(login._replace(flags=before), {}).record
    plan = plan_prefs(login._replace(flags=now), recorded)
    sent = {**plan.up, **plan.after_up, **plan.exit_node}
    assert sent == {name: KNOWN_FLAGS[name].default for name in recorded} | now
    assert all(KNOWN_FLAGS[name].set for name in plan.set)
    assert plan.record.keys() <= now.keys()


def test_the_kubelets_variables_for_a_service_draw_no_warning():
    names = ("TS_LOCAL_ADD_SERVICE_HOST", "TS_LOCAL_ADD_PORT", "TS_LOCAL_ADD_PORT_80_TCP")
    assert settings(**dict.fromkeys(names, "1")).warnings == ()
    assert "meant TS_LOCAL_ADDR_PORT" in settings(TS_LOCAL_ADD_PORT="1").warnings[0]
