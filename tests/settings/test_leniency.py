"""What is wrong with the settings, and yet must not stop a start."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from containerboot.base.errors import Fatal
from containerboot.settings.conflicts import UDP_GRO, VIA_INGRESS
from containerboot.settings.flags import KNOWN_FLAGS
from containerboot.settings.load import load_settings
from containerboot.settings.read import parse_settings
from containerboot.tailscale.argv import plan_prefs

KERNEL = {"TS_USERSPACE": "false"}
KUBERNETES = {"KUBERNETES_SERVICE_HOST": "10.43.0.1"}
CONFIG = {"TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR": "/etc/tsconfig"}
ONCE = {"TS_AUTH_ONCE": "true"}


def with_saved_login(env):
    return parse_settings(env, may_have_login=lambda _: True)


def comparable(settings):
    sources = {flag: credential.source for flag, credential in settings.login.credentials.items()}
    return settings._replace(warnings=(), login=settings.login._replace(credentials=sources))


@pytest.mark.parametrize(
    ("mode", "name", "value", "said"),
    [
        ({}, "TS_USERSPACE", "maybe", "Until then it is true"),
        ({}, "TS_ENABLE_METRICS", "enabl\udce9d", "Until then it is false"),
        ({}, "TS_DEBUG_FIREWALL_MODE", "off", "no effect in userspace mode"),
        (KERNEL, "TS_DEBUG_FIREWALL_MODE", "nft", "auto, iptables, nftables"),
        ({}, UDP_GRO, "true", "no effect in userspace mode"),
        (KERNEL, VIA_INGRESS, "true", "no effect without TS_SERVE_CONFIG"),
        ({"TS_SERVE_CONFIG": "/a"}, VIA_INGRESS, "yes", "left at its default"),
        ({"TS_LOCAL_ADDR_PORT": "9002"}, "TS_ENABLE_METRICS", "on", "since TS_LOCAL_ADDR_PORT='9002' is not"),
        ({}, "TS_BOOT_TIMEOUT", "90", "Write 90s"),
        ({}, "TS_BOOT_TIMEOUT", "0", "no time to start"),
        ({}, "CONTAINERBOOT_DRAIN", "soon", "not a duration"),
        ({}, "CONTAINERBOOT_LOG_LEVEL", "loud", "debug, info"),
        ({}, "TS_DEBUG_ADDR_PORT", "host:1", "/debug/ is not served"),
        ({}, "TS_KUBE_SECRET", "$(POD_NAME)", "no effect"),
        ({}, "POD_IPS", "", "status.podIPs"),
        (KUBERNETES, "KUBERNETES_SERVICE_PORT_HTTPS", "https", "it is 443"),
        ({"TS_ENABLE_HEALTH_CHECK": "true"}, "TS_HEALTHCHECK_ADDR_PORT", "0.0.0.0:9002", "on that port"),
        ({"TS_AUTHKEY": "a"}, "TS_AUTHKEY_FILE", "/k", "since TS_AUTHKEY is set"),
        ({"TS_AUTHKEY": "a"}, "TS_CLIENT_SECRET_FILE", "/k", "since TS_AUTHKEY is set"),
        ({"TS_CLIENT_SECRET": "a"}, "TS_AUTH_KEY_FILE", "tskey-auth-a", "since TS_CLIENT_SECRET is set"),
        (CONFIG, "TS_AUTHKEY", "/a/path", "config file"),
        (CONFIG, "TS_ROUTES", "0.0.0.0/0", "config file"),
        (CONFIG, "TS_HOSTNAME", "my_app", "config file"),
        (CONFIG, "TS_ACCEPT_DNS", "true", "config file"),
        (CONFIG, "TS_EXTRA_ARGS", "--no-such-flag", "config file"),
        (CONFIG, "TS_ACCEPT_ROUTES", "true", "meant a field of the config file"),
    ],
)
def test_a_setting_that_we_can_run_without_gets_one_warning_and_changes_nothing(mode, name, value, said):
    settings = parse_settings(mode | {name: value})
    (warning,) = settings.warnings
    assert warning.startswith(name)
    assert said in warning
    assert comparable(settings) == comparable(parse_settings(mode))


def test_both_health_listeners_can_be_had_on_different_ports():
    settings = parse_settings({"TS_ENABLE_HEALTH_CHECK": "true", "TS_HEALTHCHECK_ADDR_PORT": ":8080"})
    assert (settings.local_listener.port, settings.health_listener.port) == (9002, 8080)


@pytest.mark.parametrize(("name", "value"), [("TS_STATE_DIR", "/var/lib/tailscale"), ("TS_AUTHKEY", "tskey-auth-a")])
def test_a_comment_that_an_env_file_left_in_a_value_is_pointed_out(name, value):
    (warning,) = parse_settings({name: f"{value}  # keep"}).warnings
    assert warning.startswith(f"{name} ends in what looks like a comment")
    assert value not in warning
    assert parse_settings({name: f"{value}#1", "TS_SERVE_CONFIG": '{"_comment": "no. #1"}'}).warnings == ()


def test_a_lone_quote_is_an_ordinary_character():
    settings = parse_settings({"TS_TAILSCALED_EXTRA_ARGS": "--statedir=/o'brien --verbose=1"})
    assert settings.daemon_args == ("--statedir=/o'brien", "--verbose=1")
    assert "never closed" in settings.warnings[0]


def test_a_tag_gets_the_prefix_that_it_lacks():
    settings = parse_settings({"TS_EXTRA_ARGS": "--advertise-tags=container,tag:b"})
    assert settings.login.flags["advertise-tags"] == "tag:container,tag:b"
    assert "in TS_EXTRA_ARGS lacks the prefix tag:" in settings.warnings[0]


@pytest.mark.parametrize(
    "env",
    [
        {"TS_HOSTNAME": "my_app"},
        {"TS_EXTRA_ARGS": "--exit-node-allow-lan-access"},
        {"TS_AUTHKEY": "/run/secrets/key"},
        {"TS_AUTHKEY": "a", "TS_CLIENT_SECRET": "b"},
        ONCE | {"TS_EXTRA_ARGS": "--acept-routes"},
    ],
)
def test_what_stops_only_a_login_is_refused_unless_one_is_saved(tmp_path, env):
    env |= {"TS_STATE_DIR": str(tmp_path)}
    state = tmp_path / "tailscaled.state"
    state.write_text('{"_machinekey": "a"}')
    with pytest.raises(Fatal) as refused:
        load_settings(env)

    state.write_text('{"_machinekey": "a", "profile-1a2b": "b"}')
    for settings in (load_settings(env), load_settings(env | KUBERNETES)):
        assert settings.login.refusals == refused.value.args
        assert any(warning.startswith(refused.value.args[0]) for warning in settings.warnings)
    with pytest.raises(Fatal):
        load_settings(env, for_login=True)


@pytest.mark.parametrize(
    "extra", ["--shields-pu", "--hostname=My App", "--netfilter-mode=no", "--exit-node=a --advertise-exit-node"]
)
def test_a_mistyped_line_under_auth_once_changes_no_pref(extra):
    env = {"TS_HOSTNAME": "app", "TS_EXTRA_ARGS": f"--accept-dns --ssh {extra}"}
    plan = plan_prefs(with_saved_login(env | ONCE).login, {"shields-up": "true", "exit-node": "100.64.0.9"})
    assert plan.set == {"accept-dns": "true", "hostname": "app"}
    with pytest.raises(Fatal):
        with_saved_login(env)


@pytest.mark.parametrize(
    ("env", "fix"),
    [
        ({}, "TS_STATE_DIR"),
        (KUBERNETES | {"TS_KUBE_SECRET": ""}, "name a Secret in TS_KUBE_SECRET"),
        ({"TS_STATE_DIR": "/s", "TS_TAILSCALED_EXTRA_ARGS": "--state=mem:"}, "remove --state"),
    ],
)
def test_the_advice_on_state_in_memory_fits_its_cause(env, fix):
    assert fix in load_settings(env).warnings[-1]


_values = st.text(max_size=12) | st.sampled_from(["tag:a", "a", "::/0", "fd7a:115c:a1e0:b1a::/64", "1s", "off", ":1"])
_words = st.text(max_size=6) | st.builds("--{}={}".format, st.sampled_from(sorted(KNOWN_FLAGS)), _values)


@given(st.lists(_words, max_size=4))
def test_no_extra_args_stop_a_saved_login_under_auth_once(words):
    login = with_saved_login(ONCE | {"TS_EXTRA_ARGS": " ".join(words)}).login
    assert "accept-dns" in plan_prefs(login, {"ssh": "true"}).set
    assert all("TS_EXTRA_ARGS" in refusal for refusal in login.refusals)
