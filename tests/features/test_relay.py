"""Real traffic through the lab's relay."""

import json

import pytest

from tests.lab import parts
from tests.lab.container import OURS
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import PORT, Repeating, request, tcp_name
from tests.support.hurry import hurried
from tests.support.notices import await_no_notice, await_notice
from tests.support.waiting import eventually, throughout


def relay_finding(container):
    findings = json.loads(container.exec(OURS, "doctor", "--json").stdout)["findings"]
    return next(f"{each['result']}: {each['detail']}" for each in findings if each["test"] == "relay")


def block_udp(host):
    chain = 'type filter hook input priority -10; iifname "eth0" meta l4proto udp drop;'
    host.sh(f"nft 'add table inet blocked {{ chain input {{ {chain} }}; }}'")


@pytest.mark.parametrize(
    ("release", "is_blocked_here", "cause"),
    [(parts.OLD, True, "UDP from this node gets no answer"), (parts.NEW, False, "UDP works here")],
)
def test_a_busy_relayed_peer_is_named_with_the_likely_cause_until_its_path_is_direct(
    lab, release, is_blocked_here, cause
):
    backend, client = lab.backend(), lab.node(version=parts.NEW)
    pod = lab.sidecar("app", release, CONTAINERBOOT_SERVE=f"tcp:80={backend.ipv4}:{PORT}", TS_ENABLE_METRICS="true")
    block_udp(blocked := pod if is_blocked_here else client)
    container = pod.start(*hurried("lab relay"))
    eventually(lambda: tcp_name(client, pod.device.ipv4, 80))
    with Repeating(lambda: tcp_name(client, pod.device.ipv4, 80), 0.5):
        throughout(lambda: "through the relay" not in container.log, 7)
    assert relay_finding(container).startswith("ok")

    with Repeating(lambda: request(client, pod.device.ipv4, 80, "/", "POST", bytes(200_000)).status, 0.2):
        await_notice(container, "relay", cause)
        assert relay_finding(container).startswith(f"warn: Traffic with client.{DOMAIN} goes through the relay")
        blocked.sh("nft delete table inet blocked")
        await_no_notice(container, "relay")
    assert relay_finding(container).startswith("ok")
