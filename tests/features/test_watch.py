"""CONTAINERBOOT_WATCH against a real API server. No kubelet runs, so each volume stays as old as a test leaves it."""

import json

import pytest

from tests.lab import parts
from tests.lab.api_relay import ApiRelay
from tests.lab.group import Sources
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import tcp_name
from tests.support.configs import egress_entry, ingress_entry, site
from tests.support.hurry import hurried
from tests.support.notices import await_no_notice, await_notice
from tests.support.waiting import eventually, throughout

SERVICE, FILE = "100.100.9.9", "ingress-config.json"


def to(number):
    return {"svc:db": ingress_entry((SERVICE, f"10.43.0.{number}"))}


def in_force(pod):
    return [number for number in range(1, 6) if pod.mentions(f"10.43.0.{number}")]


@pytest.fixture
def pod(lab):
    pod = lab.ingress_replica(version=parts.NEW, TS_ENABLE_METRICS="true", CONTAINERBOOT_DRAIN="0")
    pod.proxies.put(FILE, to(1))
    return pod


def test_each_file_of_an_ingress_replica_is_in_force_while_its_volume_is_old(lab, version):
    pod, backend, client = lab.ingress_replica(version=version), lab.backend(), lab.node()
    sources, container = Sources(pod), pod.start()
    sources.put(FILE, {"svc:db": ingress_entry((SERVICE, backend.ipv4))})
    sources.put("serve-config.json", site(backend.ipv4))
    sources.configure(AdvertiseServices=["svc:db"])
    lab.control.approve_routes(pod.device, services={"svc:db": [SERVICE]})
    eventually(lambda: tcp_name(client, SERVICE) == "backend")
    eventually(lambda: tcp_name(client, pod.device.ipv4, 80, f"ingress-0.{DOMAIN}") == "backend")
    assert container.await_ready().advertised == ["svc:db"]
    assert list(pod.secret.json(FILE)["configs"]) == ["svc:db"]

    sources.put(FILE, "{")
    eventually(lambda: "cannot be used" in container.get("/readyz").text)
    assert tcp_name(client, SERVICE) == "backend"


def test_an_egress_service_answers_while_the_volume_is_empty(lab):
    pod, target, client = lab.egress_replica(), lab.node("db"), lab.host()
    sources = Sources(pod)
    pod.start()
    sources.put("egress-services", {"db": egress_entry(10001, fqdn=target.device.fqdn)})
    eventually(lambda: tcp_name(client, pod.ipv4, 10001) == "db")


def test_an_old_volume_takes_nothing_back_in_an_outage_or_after_a_crash_or_a_restart(pod):
    sources, container = Sources(pod), pod.start()
    for number in (2, 3):
        sources.put(FILE, to(number))
    sources.configure(AdvertiseServices=["svc:db"])

    def is_newest():
        return in_force(pod) == [3] and container.advertised == ["svc:db"]

    eventually(is_newest)
    with pod.api_outage():
        pod.configure(Hostname="other")  # Content that we have not seen makes us find the outage.
        container.await_log("CONTAINERBOOT_WATCH cannot watch Secret")
        pod.proxies.put(FILE, to(2))
        throughout(lambda: in_force(pod) == [3], 3)
    eventually(is_newest, 60)

    container.await_ready(60).daemon.kill()
    container.await_log("Startup complete", times=2)
    assert is_newest()
    container.kill()
    container = pod.start()
    assert is_newest() and "10.43.0.2" not in container.log

    container.kill()
    sources.revoke()
    container = pod.run().await_log("Node state: Running")
    throughout(lambda: in_force(pod) == [3], 2)
    pod.proxies.put(FILE, to(3))
    container.await_ready()
    assert is_newest()


def test_without_permission_the_volume_is_used_and_a_notice_says_so(pod):
    sources = Sources(pod, may_watch=False)
    container = pod.start(*hurried("watch"))
    await_notice(container, "watch", "Grant it get and watch on ConfigMap ingress-ingress-config")
    for number in (2, 1):
        pod.proxies.put(FILE, to(number))
        eventually(lambda number=number: in_force(pod) == [number])

    sources.put(FILE, to(3))
    sources.grant()
    eventually(lambda: in_force(pod) == [3])
    await_no_notice(container, "watch")


def test_in_an_outage_a_newer_volume_is_used_and_the_watch_resumes_with_a_new_token(lab, pod):
    sources, container = Sources(pod), pod.start()
    with pod.api_outage(verdict="drop"):
        pod.proxies.put(FILE, to(2))
        eventually(lambda: in_force(pod) == [2], 60)
        sources.put(FILE, to(2))
        container.await_log("CONTAINERBOOT_WATCH cannot watch ConfigMap")
        lab.namespace.cluster.call("DELETE", f"{lab.namespace.path}/serviceaccounts/{pod.account}")
        lab.namespace.create("serviceaccounts", pod.account)  # The old token is now worth nothing.
        pod.account_volume.set(lab.namespace.account_files(pod.account))
    container.await_log("No longer a notice: watch ConfigMap", 60)
    sources.put(FILE, to(3))
    eventually(lambda: in_force(pod) == [3])


@pytest.mark.parametrize("status", [200, 410])
def test_a_watch_that_has_expired_is_opened_again_with_a_back_off(lab, pod, status):
    sources, relay = Sources(pod), lab.own(ApiRelay(lab, pod))
    gone = json.dumps({"type": "ERROR", "object": {"kind": "Status", "code": 410}}) + "\n"
    relay.fault = lambda call: (status, {}, gone) if "watch=true" in call.path else None
    pod.start()
    sources.put(FILE, to(2))
    eventually(lambda: in_force(pod) == [2])

    def times():
        return [call.at for call in relay.calls if "configmaps?watch" in call.path]

    eventually(lambda: len(times()) >= 5)
    assert times()[4] - times()[0] > 2


def test_a_watch_of_an_object_that_does_not_change_stays_open(lab, pod):
    Sources(pod)
    relay = lab.own(ApiRelay(lab, pod))
    lab.namespace.create("serviceaccounts", "newer-than-any-config-map")
    pod.start()
    eventually(lambda: any("configmaps?watch" in call.path for call in relay.calls))
    throughout(lambda: sum("configmaps?watch" in call.path for call in relay.calls) == 1, 6)


def test_a_watch_from_a_cache_that_lags_takes_nothing_back(lab, pod):
    sources, relay = Sources(pod), lab.own(ApiRelay(lab, pod))
    sources.put(FILE, to(2))
    stale = {"metadata": {"resourceVersion": "1"}, "data": {FILE: json.dumps(to(3))}}
    lines = "".join(json.dumps({"type": kind, "object": stale}) + "\n" for kind in ("ADDED", "MODIFIED"))
    relay.fault = lambda call: (200, {}, lines) if "configmaps?watch" in call.path else None
    container = pod.start()
    throughout(lambda: in_force(pod) == [2], 3)
    assert "10.43.0.3" not in container.log


def test_the_variable_has_no_effect_in_another_pod(lab):
    container = lab.proxy(CONTAINERBOOT_WATCH="true").start().await_ready()
    assert "WATCH" not in container.log and "watch" not in container.status()["extras"]
