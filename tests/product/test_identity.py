"""The node keeps its identity and its site."""

import time

from hypothesis import given
from hypothesis import strategies as st

from containerboot.features.certificates.refresh import TURN_SECONDS, TURNS, seconds_until_turn
from tests.lab import parts
from tests.lab.acme import CertificateAuthority
from tests.lab.cluster import Secret
from tests.lab.container import CONTROL
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import Repeating
from tests.support.certificates import ending_in
from tests.support.configs import site
from tests.support.hurry import hurried
from tests.support.waiting import eventually, throughout

WIKI = f"wiki.{DOMAIN}"


def with_an_unnamed_volume(lab, name="sidecar", volume=None):
    pod = lab.sidecar(name, parts.NEW, TS_STATE_DIR=None)
    pod.state = pod.mounts["/var/lib/tailscale"] = volume or pod.state
    return pod


def device_id(container):
    return container.status()["node"]["id"]


def test_a_volume_with_no_state_dir_keeps_the_device_also_for_tailscales_entrypoint_once_it_is_named(lab):
    """Tailscale's entrypoint leaves such a volume empty, and makes a new device at each start."""
    pod = with_an_unnamed_volume(lab)
    (pod.state / "lost+found").mkdir()
    assert pod.run(CONTROL, "check").wait() == 0 and len(list(pod.state.iterdir())) == 1
    for _ in range(2):
        container = pod.start()
        assert "warning" not in "".join(container.own_lines)
        assert container.exec(CONTROL, "doctor").returncode == 0
        container.kill()
    pod.start(pod.upstream, env={"TS_STATE_DIR": "/var/lib/tailscale"})
    assert len(lab.control.devices()) == 1


def test_a_volume_that_holds_the_hosts_node_is_left_alone(lab):
    host = lab.sidecar("host", parts.NEW)
    host.start(host.upstream).stop()
    before = {path: path.read_bytes() for path in host.state.rglob("*") if path.is_file()}
    container = with_an_unnamed_volume(lab, volume=host.state).start()
    assert "holds files that may be another node's" in container.log
    assert device_id(container) != host.device.id
    assert {path: path.read_bytes() for path in host.state.rglob("*") if path.is_file()} == before


def test_a_second_container_on_that_volume_never_takes_the_firsts_device(lab):
    first = with_an_unnamed_volume(lab, "web")
    second = with_an_unnamed_volume(lab, "db", first.state)
    owner = first.start()
    owned = device_id(owner)
    for _ in range(2):  # While the owner runs, and while it is stopped.
        other = second.start()
        assert "is another container's" in other.log and device_id(other) != owned
        other.kill()
        owner.kill()
    assert device_id(first.start()) == owned


def test_a_state_directory_on_no_volume_is_in_the_log(lab):
    """Tailscale's entrypoint says nothing."""
    container = lab.sidecar(version=parts.NEW, TS_STATE_DIR="/tmp/state").start()
    assert "warning: TS_STATE_DIR=/tmp/state is not on a volume" in container.log


def test_a_sidecar_whose_only_link_goes_says_so_and_exits_but_not_one_that_gets_another(lab):
    """Under Tailscale's entrypoint it stays healthy in the dead network."""
    pod = lab.sidecar(version=parts.NEW)
    container = pod.start(*hurried("lab uplink")).await_ready()
    pod.sh("ip link set eth0 down")
    throughout(lambda: container.get("/healthz").status == 200, 1.5)
    pod.sh("ip link delete eth0")
    eventually(lambda: "only way out, eth0, is gone" in container.get("/healthz").text)
    pod.sh("ip link add eth1 up type bridge")
    eventually(lambda: container.get("/healthz").status == 200)
    pod.sh("ip link delete eth1")
    assert container.wait() == 1
    assert "only way out, eth1, is gone" in container.last_line and "auth key" not in container.log


def reader(lab, ca, number, version, verbs=("get", "patch", "update", "watch")):
    pod = lab.ingress_replica(f"ingress-{number}", version, cluster={"verbs": verbs}, **ca.env)
    pod.configure(AdvertiseServices=["svc:wiki"])
    pod.proxies.put("serve-config.json", {"Services": {"svc:wiki": site("10.43.0.30", WIKI, 443)}})
    return pod.start(*hurried("lab certificate turns")).await_ready()


def days_left(container):
    return round((container.status()["certificates"][0]["expires"] - time.time()) / 86400)


def test_replicas_that_may_not_list_secrets_serve_a_renewed_certificate_and_restart_in_turn(lab, version):
    """Under Tailscale's entrypoint they serve the old one past its end."""
    ca, stored = lab.own(CertificateAuthority(lab)), Secret(lab.namespace, WIKI)
    lab.control.call("dns", {"CertDomains": [WIKI]})
    stored.create(ending_in(15, WIKI, ca))
    renewed = ending_in(89, WIKI, ca)
    replicas = [reader(lab, ca, number, version) for number in (1, 2)]
    lister = reader(lab, ca, 3, version, ("get", "patch", "update", "list"))
    assert list(map(days_left, replicas)) == [15, 15]

    stored.patch(renewed)

    def is_one_up():
        return any(each.log.count("Node state: Running") > each.log.count("Starting it again") for each in replicas)

    with Repeating(is_one_up, 0.05) as looks:
        for each in replicas:
            each.await_log("Startup complete", times=2)
    assert all(looks.results)
    eventually(lambda: [days_left(each.await_ready()) for each in replicas] == [89, 89])
    assert [each.log.count("Starting it again") for each in (*replicas, lister)] == [1, 1, 0]
    assert len(lab.control.devices()) == 3


def test_a_certificate_that_tailscaled_rejects_costs_one_restart(lab):
    ca, stored = lab.own(CertificateAuthority(lab)), Secret(lab.namespace, WIKI)
    lab.control.call("dns", {"CertDomains": [WIKI]})
    stored.create(ending_in(15, WIKI, ca))
    container = reader(lab, ca, 1, parts.NEW)
    stored.patch(ending_in(89, f"other.{DOMAIN}", ca))
    container.await_log("Startup complete", times=2)
    eventually(lambda: container.get("/readyz").status == 503)
    throughout(lambda: container.log.count("Starting it again") == 1, 10)


@given(st.integers(1, 50), st.integers(1, TURNS - 1), st.floats(0, 2e9), st.floats(0, 100))
def test_neighbouring_replicas_never_have_their_turn_together(ordinal, distance, now, later):
    one = now + seconds_until_turn(ordinal, now)
    other = now + later + seconds_until_turn(ordinal + distance, now + later)
    assert abs(one - other) > TURN_SECONDS - 0.01
