"""Files from a real API server. No kubelet runs, so each volume stays as old as a test leaves it."""

import json
import threading
import time

import pytest

from tests.lab import parts
from tests.lab.api_relay import ApiRelay
from tests.lab.group import Sources
from tests.lab.pod import ALL_VERBS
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
    assert "CONTAINERBOOT_WATCH" not in pod.env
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
        pod.proxies.put(FILE, to(2))
        throughout(lambda: in_force(pod) == [3], 3)
    eventually(is_newest, 60)

    container.await_ready(60).daemon.kill()
    container.await_log("Startup complete", times=2)
    assert is_newest()
    container.kill()
    container = pod.start().await_ready()
    assert is_newest() and "10.43.0.2" not in container.log


def test_without_permission_the_volume_is_used_and_with_the_variable_a_notice_says_so(pod):
    sources = Sources(pod, may_watch=False)
    container = pod.start(*hurried("watch"), env={"CONTAINERBOOT_WATCH": "true"})
    await_notice(container, "watch", "Grant it get and watch on ConfigMap ingress-ingress-config")
    for number in (2, 1):
        pod.proxies.put(FILE, to(number))
        eventually(lambda number=number: in_force(pod) == [number])

    sources.put(FILE, to(3))
    sources.grant()
    eventually(lambda: in_force(pod) == [3])
    await_no_notice(container, "watch")


def test_in_an_outage_a_newer_volume_is_used_and_the_watch_resumes_with_a_new_token(lab, pod):
    sources, container = Sources(pod), pod.start(env={"CONTAINERBOOT_WATCH": "true"})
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
    pod.start(*hurried("watch"))

    def about_it():
        return [call.path for call in relay.calls if "configmaps" in call.path]

    eventually(lambda: any("watch" in path for path in about_it()))
    time.sleep(1.5)  # It is read until its first event has come.
    before = about_it()
    throughout(lambda: about_it() == before, 3)
    assert sum("watch" in path for path in before) == 1


def test_a_watch_from_a_cache_that_lags_takes_nothing_back(lab, pod):
    sources, relay = Sources(pod), lab.own(ApiRelay(lab, pod))
    sources.put(FILE, to(2))
    stale = {"metadata": {"resourceVersion": "1"}, "data": {FILE: json.dumps(to(3))}}
    lines = "".join(json.dumps({"type": kind, "object": stale}) + "\n" for kind in ("ADDED", "MODIFIED"))
    relay.fault = lambda call: (200, {}, lines) if "configmaps?watch" in call.path else None
    container = pod.start()
    throughout(lambda: in_force(pod) == [2], 3)
    assert "10.43.0.3" not in container.log


def test_a_watch_that_gets_no_headers_is_made_up_for_by_reading_and_holds_no_volume_back(lab, pod):
    sources, relay, released = Sources(pod), lab.own(ApiRelay(lab, pod)), threading.Event()
    lab.cleanup.callback(released.set)
    relay.fault = lambda call: released.wait() and (503, {}) if "watch=true" in call.path else None
    container = pod.start(*hurried("watch"))
    sources.put(FILE, to(2))
    eventually(lambda: in_force(pod) == [2], 10)
    relay.fault = lambda call: released.wait() and (503, {}) if "configmaps" in call.path else None
    pod.proxies.put(FILE, to(3))
    eventually(lambda: in_force(pod) == [3], 10)  # A call has 13 s.
    assert container.status()["notices"] == []


def test_watches_that_are_cut_when_idle_are_no_notice(lab, pod):
    sources, relay = Sources(pod), lab.own(ApiRelay(lab, pod))
    relay.idle_seconds = 0.5
    container = pod.start(env={"CONTAINERBOOT_WATCH": "true"})
    eventually(lambda: sum("configmaps?watch" in call.path for call in relay.calls) >= 3)
    sources.put(FILE, to(2))
    eventually(lambda: in_force(pod) == [2])
    assert "cannot watch" not in container.log


def test_with_the_operators_own_role_no_request_is_refused_and_a_service_waits_until_it_is_served(lab):
    pod = lab.ingress_replica(CONTAINERBOOT_FAILOVER="true", CONTAINERBOOT_DRAIN="1s")
    sources, relay = Sources(pod, may_watch=False), lab.own(ApiRelay(lab, pod))
    pod.allow("get", "patch", "update", "watch", names=["ingress-0", "ingress-0-config"])
    container = pod.start()
    sources.put("serve-config.json", {"Services": {"svc:wiki": site("10.43.0.30", f"wiki.{DOMAIN}")}})
    sources.configure(AdvertiseServices=["svc:wiki"], AdvertiseRoutes=["10.8.0.0/24"])
    eventually(lambda: container.prefs["AdvertiseRoutes"])
    assert container.await_ready().advertised == []
    pod.proxies.put("serve-config.json", {"Services": {"svc:wiki": site("10.43.0.30", f"wiki.{DOMAIN}")}})
    eventually(lambda: container.advertised == ["svc:wiki"])
    assert [each for each in container.status()["notices"] if each["kind"] == "watch"] == []
    assert container.stop() == 0
    assert [call.path for call, status in relay.answers if call.is_ours and status == 403] == []


@pytest.mark.parametrize("verbs", [("get", "patch", "update"), (*ALL_VERBS, "watch")], ids=["polled", "watched"])
def test_a_plain_ingress_gets_another_backend_and_loses_funnel_while_its_volume_is_old(lab, verbs):
    backends, client = [lab.backend(name) for name in ("first", "second")], lab.node()
    pod = lab.plain_ingress(site(backends[0].ipv4) | {"AllowFunnel": {"${TS_CERT_DOMAIN}:443": True}}, verbs=verbs)
    relay, container = lab.own(ApiRelay(lab, pod)), pod.start(*hurried("watch"))
    eventually(lambda: tcp_name(client, pod.device.ipv4, 80, f"proxy.{DOMAIN}") == "first")
    assert container.serve_config["AllowFunnel"]

    pod.secret.patch({"serve-config": json.dumps(site(backends[1].ipv4))})
    eventually(lambda: tcp_name(client, pod.device.ipv4, 80, f"proxy.{DOMAIN}") == "second")
    assert "AllowFunnel" not in container.serve_config
    pod.secret.patch({"serve-config": None, "cap-106.hujson": None})  # An emptied Secret takes nothing away.
    throughout(lambda: container.serve_config["Web"] and container.get("/readyz").status == 200, 1.5)
    assert [call.path for call, status in relay.answers if call.is_ours and status == 403] == []


def test_a_start_from_a_volume_that_lacks_the_new_auth_key_logs_in_with_that_key(lab, pod):
    Sources(pod)
    pod.configure(AuthKey=None)  # So tailscaled is launched at once.
    pod.start().await_ready()
    assert "reissue_authkey" not in pod.secret.read()


def test_the_variable_has_no_effect_outside_the_operators_pods(lab):
    container = lab.proxy(CONTAINERBOOT_WATCH="true").start().await_ready()
    assert "WATCH" not in container.log and "watch" not in container.status()["extras"]
