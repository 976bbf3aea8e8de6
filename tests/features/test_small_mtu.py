"""A network whose MTU is too small for a whole tunnel packet. `make bench` has the speeds."""

import json
import socket
import struct

import pytest

from tests.lab import hardships, parts
from tests.lab.container import OURS
from tests.lab.traffic import (
    PORT,
    Backend,
    assert_carries_ten_megabytes,
    request,
    ten_megabytes,
    udp_flow,
)
from tests.support.hurry import hurried
from tests.support.waiting import eventually

UDP_SEGMENT = 103


def await_direct_path(client, device):
    """Through the relay, which is TCP, no MTU is too small."""

    def is_direct():
        # A ping through the tunnel makes both ends offer their addresses. A plain one tries only those in the map.
        client.daemon.tailscale("ping", "--tsmp", "--c=1", "--timeout=2s", device.ipv4)
        return client.daemon.tailscale("ping", "--c=2", device.ipv4)

    eventually(is_direct, 60)


def mtu_finding(container):
    findings = json.loads(container.exec(OURS, "doctor", "--json").stdout)["findings"]
    return next((each["result"], each["detail"]) for each in findings if each["test"] == "mtu")


def test_forwarded_transfers_pass_in_both_directions_also_after_a_flush(lab, version, firewall):
    backend, client = lab.backend(), lab.node()
    pod = lab.sidecar("proxy", version, TS_USERSPACE="false", TS_DEST_IP=backend.ipv4, TS_DEBUG_FIREWALL_MODE=firewall)
    pod.sh("ip link set eth0 mtu 1280")
    container = pod.start(*hurried("lab firewall audit")).await_ready()
    assert "MTU is 1280, too small for a whole tunnel packet, so TCP is kept to packets of 1200 bytes" in container.log
    assert mtu_finding(container)[0] == "ok"
    await_direct_path(client, pod.device)
    assert_carries_ten_megabytes(client, pod.device.ipv4)

    def has_limit():
        return "1160" in pod.sh("iptables-legacy-save; nft list ruleset")

    pod.sh(hardships.FLUSH_FIREWALL)
    eventually(has_limit)
    container.kill()
    pod.sh("ip link set eth0 mtu 1500")
    pod.start()
    eventually(lambda: not has_limit())


def test_a_plain_node_serves_both_families_where_only_its_route_has_the_small_mtu(lab, version):
    client, pod = lab.node(), lab.sidecar("app", version, TS_USERSPACE="false")
    pod.sh("ip route replace default via 10.42.0.1 mtu 1300; ip route replace 10.42.0.0/16 dev eth0 mtu 1300")
    pod.start().await_ready()
    eventually(lambda: pod.device.ipv6 in pod.sh("ip addr"))
    lab.own(Backend(pod, "app", pod.device.addresses))
    await_direct_path(client, pod.device)
    for address in pod.device.addresses:
        assert_carries_ten_megabytes(client, address)


def test_a_burst_of_large_udp_packets_arrives(lab, version):
    client, pod = lab.node(), lab.sidecar("app", version, TS_USERSPACE="false")
    pod.sh("ip link set eth0 mtu 1280")
    pod.start().await_ready()
    await_direct_path(client, pod.device)
    address = client.device.ipv4
    with client.open_socket(address, socket.SOCK_DGRAM) as receiver, udp_flow(pod, address, 4433) as sender:
        receiver.bind((address, 4433))
        receiver.settimeout(5)
        sender.sendmsg([bytes(8 * 1250)], [(socket.IPPROTO_UDP, UDP_SEGMENT, struct.pack("H", 1250))])  # As QUIC sends.
        assert [len(receiver.recv(2000)) for _ in range(8)] == [1250] * 8


@pytest.mark.version_matters
@pytest.mark.parametrize(
    ("release", "env"), [(parts.NEW, {}), (parts.OLD, {"TS_DEBUG_MTU": "1200"})], ids=["by itself", "as advised"]
)
def test_a_userspace_node_sends_a_download(lab, release, env):
    backend, client = lab.backend(), lab.node()
    pod = lab.sidecar("app", release, CONTAINERBOOT_SERVE=f"tcp:80={backend.ipv4}:{PORT}", **env)
    pod.sh("ip link set eth0 mtu 1280; ip route replace 10.42.0.0/16 dev eth0 advmss 1200")
    container = pod.start()
    await_direct_path(client, pod.device)
    assert request(client, pod.device.ipv4, 80, "/blob", timeout=30).body == ten_megabytes()
    assert container.daemon.environ().get("TS_DEBUG_DISABLE_UDP_GSO") == (None if env else "true")
    result, detail = mtu_finding(container)
    assert result == "ok" if env else "set TS_DEBUG_MTU=1200" in detail


def test_a_value_that_the_user_has_set_wins_and_a_usual_network_gets_nothing(lab):
    pod = lab.sidecar("app", parts.NEW)
    container = pod.start()
    assert "TS_DEBUG_DISABLE_UDP_GSO" not in container.daemon.environ() and "MTU is" not in container.log
    container.kill()
    pod.sh("ip link set eth0 mtu 1280")
    container = pod.start(env={"TS_DEBUG_DISABLE_UDP_GSO": "false"})
    assert container.daemon.environ()["TS_DEBUG_DISABLE_UDP_GSO"] == "false"
