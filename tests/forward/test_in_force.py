"""Which services stay in force through a lost mount and a crash."""

import json
import shutil

import pytest

from tests.lab.traffic import ask, assert_reaches, udp_flow
from tests.support.configs import egress_entry, ingress_entry
from tests.support.waiting import eventually

KEPT, REMOVED = "100.100.9.9", "100.100.9.10"


@pytest.mark.parametrize("kind", ["ingress", "egress"])
def test_services_stay_when_their_directory_vanishes(lab, kind):
    pod = getattr(lab, f"{kind}_replica")()
    directory = pod.plain_volume("/etc/proxies")
    name, entry = {
        "ingress": ("ingress-config.json", ingress_entry((KEPT, "100.80.0.1"))),
        "egress": ("egress-services", egress_entry(10001, ip="100.80.0.1")),
    }[kind]
    (directory / name).write_text(json.dumps({"svc:db": entry}))
    container = pod.start().await_ready()
    shutil.rmtree(directory)
    eventually(lambda: f"{name} cannot be used: its directory" in container.get("/readyz").text)
    assert pod.mentions("100.80.0.1")
    assert "svc:db" in pod.secret[name]


def test_after_a_crash_a_service_keeps_its_address_and_a_removed_ones_flows_end(lab, stack):
    working, thief, removed, client = *(lab.backend(name) for name in ("working", "thief", "removed")), lab.node()
    pod = lab.ingress_replica(version=stack[0], TS_DEBUG_FIREWALL_MODE=stack[1])
    both = {"svc:a": ingress_entry((KEPT, thief.ipv4)), "svc:z": ingress_entry((KEPT, working.ipv4))}
    going = {"svc:going": ingress_entry((REMOVED, removed.ipv4))}
    pod.proxies.put("ingress-config.json", {"svc:z": both["svc:z"]} | going)
    container = pod.start()
    lab.control.approve_routes(pod.device, services={"svc:z": [KEPT], "svc:going": [REMOVED]})
    assert_reaches(client, REMOVED, removed)
    pod.proxies.put("ingress-config.json", both | going)
    container.await_log("'svc:a' is skipped")

    with udp_flow(client, REMOVED) as flow:
        eventually(lambda: ask(flow) == "removed")
    with pod.api_outage():  # It holds the next tailscaled back.
        container.daemon.kill()
        container.await_log("cannot be reached")
        pod.proxies.put("ingress-config.json", both)
        assert f"src={removed.ipv4} " in pod.sh("conntrack -L -p udp")
    container.await_log("Startup complete", times=2).await_log("UDP flows to the current rules")
    assert f"src={removed.ipv4} " not in pod.sh("conntrack -L -p udp")
    assert_reaches(client, KEPT, working)
    assert pod.secret.json("ingress-config.json")["configs"].keys() == {"svc:z"}
