"""Each thing that `doctor` tests is broken for real, and the fix is named."""

import json
import re

import pytest

from tests.lab.container import OURS
from tests.lab.tailnet import DOMAIN
from tests.support.configs import site


def failures(output):
    return [f"{each['test']}: {each['detail']}" for each in json.loads(output)["findings"] if each["result"] == "fail"]


def assert_names(pattern, code, output):
    assert code == 1
    assert any(re.match(pattern, failure) for failure in failures(output)), output


def assert_alone_names(pod, pattern, **options):
    container = pod.run(OURS, "doctor", "--json", **options)
    assert_names(pattern, container.wait(), container.log)


def assert_inside_names(container, pattern):
    done = container.exec(OURS, "doctor", "--json")
    assert_names(pattern, done.returncode, done.stdout)


def test_a_sound_proxy_passes_every_test(lab, firewall):
    target = lab.node("db")
    pod = lab.proxy(cluster={"events": True}, TS_TAILNET_TARGET_IP=target.device.ipv4, TS_DEBUG_FIREWALL_MODE=firewall)
    done = pod.start().exec(OURS, "doctor")
    assert done.returncode == 0, done.stdout
    tests = [
        "settings",
        "tun",
        "capabilities",
        "sysctls",
        "firewall",
        "route",
        "mtu",
        "login",
        "relay",
        "rbac",
        "state",
        "node",
        "config",
        "backends",
        "visits",
    ]
    assert [line.split()[:2] for line in done.stdout.splitlines()] == [[test, "ok"] for test in tests]


@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        ("settings: TS_ROUTES.*Write 10.0.0.0/24", {"env": {"TS_ROUTES": "10.0.0.7/24"}}),
        ("tun: .*not a device.*`devices:`", {"prepare": "mkdir -p /dev/net/tun"}),
        ("tun: .*missing.*`devices:`", {"wrap": ["setpriv", "--bounding-set=-mknod"]}),
        ("capabilities: .*NET_ADMIN.*cap_add", {"wrap": ["setpriv", "--bounding-set=-net_admin"]}),
        (
            "capabilities: .*NET_RAW.*Add it",
            {"wrap": ["setpriv", "--bounding-set=-net_raw"], "env": {"TS_DEBUG_FIREWALL_MODE": "iptables"}},
        ),
        ("firewall: No firewall backend works.*NET_ADMIN", {"wrap": ["setpriv", "--bounding-set=-net_admin"]}),
        ("sysctls: net.ipv4.ip_forward.*`sysctls:`", {"prepare": "mount --bind -o ro /proc/sys /proc/sys"}),
        ("route: .*no default route.*gateway", {"prepare": "ip route del default; ip -6 route del default"}),
        ("state: .*memory.*set TS_STATE_DIR", {"env": {"TS_STATE_DIR": None}, "prepare": "umount /var/lib/tailscale"}),
        ("state: .*not on a volume.*Mount", {"env": {"TS_STATE_DIR": "/opt/state"}}),
        ("backends: .*no route to 10.43.0.30.*add a route", {"prepare": "ip route add unreachable 10.43.0.30"}),
        (
            "backends: db.example does not resolve.*DNS",
            {"env": {"TS_DEST_IP": None, "TS_EXPERIMENTAL_DEST_DNS_NAME": "db.example"}},
        ),
        ("backends: .*refused.*Start it", {"env": {"TS_SERVE_CONFIG": json.dumps(site("127.0.0.1"))}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_container_has_its_fix_named(lab, pattern, options):
    assert_alone_names(lab.sidecar(TS_USERSPACE="false", TS_DEST_IP="10.43.0.30"), pattern, **options)


def test_an_iptables_of_the_other_kind_is_no_failure(lab):
    pod = lab.sidecar(TS_USERSPACE="false")
    pod.shim("iptables", 'exec iptables-nft "$@"')
    container = pod.run(OURS, "doctor", "--json")
    assert (container.wait(), failures(container.log)) == (0, [])


@pytest.mark.parametrize("verb", ["get", "update", "patch", "create"])
def test_each_missing_verb_is_named(lab, verb):
    verbs = {"get", "update", "patch", "create"} - {verb}
    pod = lab.proxy(cluster={"verbs": sorted(verbs), "secret": None})
    assert_alone_names(pod, f"rbac: .*Add {verb} on secrets to its Role")


def test_an_api_server_that_is_away_is_not_read_as_a_denial(lab):
    pod = lab.proxy()
    with pod.api_outage():
        assert_alone_names(pod, "rbac: Permissions are unknown.*network policy")


def test_what_breaks_under_a_running_proxy_is_named(lab):
    pod = lab.proxy(TS_TAILNET_TARGET_IP="10.99.0.1")
    container = pod.start()
    assert_inside_names(container, "backends: The target 10.99.0.1 has no route: no peer")
    pod.sh("sysctl -w net.ipv4.ip_forward=0")
    assert_inside_names(container, "sysctls: .*sysctl -w net.ipv4.ip_forward=1")


def test_an_mtu_that_has_shrunk_since_the_start_is_named(lab):
    pod = lab.proxy()
    container = pod.start()
    pod.sh("ip link set eth0 mtu 1280")
    assert_inside_names(container, "mtu: .*MTU is 1280.*restart the container")


def test_a_target_that_is_not_found_is_named(lab):
    container = lab.proxy(TS_TAILNET_TARGET_FQDN=f"nobody.{DOMAIN}").run().await_log("is not found")
    assert_inside_names(container, f"backends: .*nobody.{DOMAIN} is not found.*ACLs")
