"""A ProxyGroup replica's stop. tests/product/test_operator.py rolls a whole group."""

from tests.lab import parts
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import Repeating, asking_from_new_ports
from tests.support.configs import site
from tests.support.waiting import eventually, throughout


def replica(lab, name, version=parts.NEW, **env):
    pod = lab.ingress_replica(name, version, **env)
    pod.configure(AdvertiseServices=["svc:db", "svc:wiki"])
    return pod


def test_it_advertises_each_service_until_a_sibling_runs_with_that_one(lab, version):
    pod, sibling = replica(lab, "ingress-1", version, CONTAINERBOOT_DRAIN="1s"), replica(lab, "ingress-0", version)
    sibling.configure(AdvertiseServices=["svc:db"])
    container = pod.start()
    sibling.start()
    container.signal()
    container.await_log("Advertising on until another replica runs and advertises svc:wiki")
    eventually(lambda: container.advertised == ["svc:wiki"])  # So the other has its whole drain.
    throughout(lambda: container.advertised == ["svc:wiki"], 2)
    sibling.configure(AdvertiseServices=["svc:db", "svc:wiki"])
    assert container.wait() == 0
    assert "Serving for 1 s more" in container.log and "No other replica" not in container.log
    assert "device_fqdn" not in pod.secret.read()  # Or the sibling could take its successor's prefs for a sign of life.


def test_a_sibling_that_never_comes_does_not_outlast_the_grace_period(lab):
    pod, _ = replica(lab, "ingress-0"), replica(lab, "ingress-1")
    container = pod.start()
    container.signal()
    assert container.wait(30) == 0
    assert "No other replica advertises svc:db, svc:wiki yet" in container.log
    assert "Could not" not in container.log


def test_alone_it_serves_for_as_long_as_traffic_flows(lab, version):
    backend, client, pod = lab.backend(), lab.node(), replica(lab, "ingress-0", version)
    pod.proxies.put("serve-config.json", site(backend.ipv4))
    container, address = pod.start(), pod.device.ipv4
    fetch = asking_from_new_ports(client, address, 80, f"ingress-0.{DOMAIN}")
    eventually(lambda: fetch() == "backend")
    with Repeating(fetch, 0.05) as requests:
        container.signal()
        container.await_log("this stops once traffic has ceased")
        throughout(lambda: container.advertised == [], 4)
    assert requests.errors == []
    assert container.wait(12) == 0  # The whole drain would take 16 s more.


def test_a_drain_that_is_set_wins_and_an_api_outage_is_not_taken_for_being_alone(lab):
    pod = replica(lab, "ingress-0", CONTAINERBOOT_DRAIN="2s")
    container = pod.start()
    assert container.stop() == 0
    assert "Serving for 2 s more" in container.log

    container = pod.start(env={"CONTAINERBOOT_DRAIN": None})
    with pod.api_outage():
        container.signal()
        container.await_log("The other replicas cannot be seen").await_log("while clients fail over")
