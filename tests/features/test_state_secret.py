"""The state Secret, against a real API server with real RBAC."""

import json
import signal
import uuid

import pytest

from tests.lab import parts
from tests.lab.container import OURS
from tests.lab.tailnet import AUTH_KEY, DOMAIN, prefixes
from tests.lab.traffic import assert_reaches
from tests.lab.world import BRIDGE4
from tests.support.configs import ingress_entry, many_ingress
from tests.support.waiting import eventually, throughout

STALE = {
    "pod_uid": "old-pod",
    "device_id": "old-device",
    "device_fqdn": "old.example.ts.net.",
    "device_ips": '["100.64.9.9"]',
    "https_endpoint": "old.example.ts.net",
    "egress-services": "{}",
    "ingress-config.json": "{}",
    "someone-elses": "kept",
}

CAPABILITIES = {parts.OLD: "131", parts.NEW: "142"}


def test_reset_then_device_id_then_rules_then_name_and_addresses(lab, version):
    backend = lab.backend()
    pod = lab.proxy(version=version, cluster={"secret": STALE}, TS_DEST_IP=backend.ipv4)
    # Rules wait at a gate, which shows what the Secret says while they are not there.
    gate = pod.directory / "gate"
    pod.shim(
        "iptables-legacy-restore",
        f'until [ -e {gate} -o "$1" = --test ]; do sleep 0.05; done; exec /usr/sbin/iptables-legacy-restore "$@"',
    )
    history = []
    with pod.secret.watch(history.append):
        eventually(lambda: history)
        container = pod.run()
        eventually(lambda: history[-1]["device_id"] != "old-device")
        throughout(lambda: "device_fqdn" not in history[-1] and container.get("/healthz").status == 503, 1)
        assert pod.rules() == []
        gate.touch()
        eventually(lambda: "device_fqdn" in history[-1])
        assert pod.mentions(backend.ipv4)

    capability = CAPABILITIES[version]
    reset = {
        "pod_uid": pod.env["POD_UID"],
        "tailscale_capver": capability,
        "device_id": "old-device",
        "someone-elses": "kept",
    }
    assert history[:2] == [STALE, reset]
    assert all(fields["someone-elses"] == "kept" for fields in history)
    assert all(fields.get("device_fqdn") in (None, pod.device.fqdn) for fields in history[1:])
    assert all(("device_fqdn" in fields) == ("device_ips" in fields) for fields in history)
    assert (history[-1]["device_id"], json.loads(history[-1]["device_ips"])) == (pod.device.id, pod.device.addresses)


def test_a_new_name_and_new_addresses_reach_the_rules_and_the_secret(lab, version):
    pod = lab.proxy(version=version, TS_DEST_IP="10.43.0.30")
    pod.start()
    device = pod.device

    lab.control.edit(device, Name="renamed")
    eventually(lambda: pod.secret["device_fqdn"] == f"renamed.{DOMAIN}.")
    moved = ["100.64.7.7", "fd7a:115c:a1e0::77"]
    lab.control.call("delta", {"To": device.number, "Addresses": prefixes(moved)})
    eventually(lambda: pod.secret.json("device_ips") == moved)
    assert pod.mentions(moved[0])
    assert not pod.mentions(device.ipv4)


@pytest.mark.parametrize("new_pod_each_time", [False, True])
def test_swapping_to_our_image_and_back_keeps_one_device(lab, version, new_pod_each_time):
    client, backends = lab.node(), [lab.backend(f"backend-{number}") for number in range(2)]
    pod = lab.proxy(version=version)
    seen = set()
    # Ours gets another backend, so traffic proves that its rules win over those left in the Pod.
    for entrypoint, backend in ((pod.upstream, backends[0]), (OURS, backends[1]), (pod.upstream, backends[1])):
        container = pod.start(entrypoint, env={"TS_DEST_IP": backend.ipv4, "POD_UID": uuid.uuid4()})
        pod.configure(AuthKey=None)
        assert_reaches(client, pod.device.ipv4, backend)
        seen.add((pod.secret["device_id"], pod.secret["device_fqdn"], pod.secret["_machinekey"]))
        assert container.stop() == 0
        if new_pod_each_time:
            pod.sh("nft flush ruleset; for t in nat mangle filter; do iptables -t $t -F; iptables -t $t -X; done")

    assert len(seen) == 1
    assert len(lab.control.devices()) == 2


def sidecar_in_cluster(lab, **cluster):
    pod = lab.sidecar().join_cluster(**cluster)
    del pod.env["TS_STATE_DIR"]
    return pod


def test_a_missing_secret_is_created_by_tailscaled_and_then_filled(lab):
    pod = sidecar_in_cluster(lab, secret=None)
    pod.start()
    stored = pod.secret.read()
    assert (stored["device_fqdn"], stored["pod_uid"], stored["tailscale_capver"]) == (
        pod.device.fqdn,
        pod.env["POD_UID"],
        CAPABILITIES[pod.version],
    )


@pytest.mark.parametrize("once", ["true", "false"])
def test_a_key_in_the_secret_logs_in_and_goes_only_with_auth_once(lab, once):
    lab.control.policy(AuthKey=AUTH_KEY)
    pod = sidecar_in_cluster(lab, secret={"authkey": f"{AUTH_KEY}\n"})
    container = pod.start(env={"TS_AUTHKEY": None, "TS_AUTH_ONCE": once})
    assert ("authkey" in pod.secret.read()) == (once == "false")
    assert AUTH_KEY not in container.log


def test_the_record_of_flags_lives_in_the_secret_too(lab):
    pod = sidecar_in_cluster(lab)
    pod.start(env={"TS_ROUTES": "10.0.0.0/24"}).stop()
    assert not pod.start().prefs["AdvertiseRoutes"]


@pytest.mark.parametrize(
    ("verbs", "secret", "named"),
    [
        (("update", "patch"), {}, "may not get"),
        (("get", "patch"), {}, "may not update"),
        (("get", "update", "patch"), None, "may not create"),
        (("get", "update"), {"authkey": AUTH_KEY}, "may not patch"),
    ],
)
def test_a_missing_permission_is_named_before_anything_changes(lab, verbs, secret, named):
    pod = sidecar_in_cluster(lab, verbs=verbs, secret=secret)
    container = pod.run(env={"TS_AUTHKEY": None})
    assert container.wait() == 1
    assert named in container.last_line
    assert named in container.termination_log.read_text()
    assert lab.control.devices() == []
    assert secret is None or pod.secret.read() == secret


def test_without_patch_the_node_runs_and_we_write_nothing(lab):
    pod = sidecar_in_cluster(lab, verbs=("get", "update"))
    container = pod.start().await_ready()
    assert "_machinekey" in pod.secret.read()
    assert not {"device_id", "pod_uid", "tailscale_capver"} & pod.secret.read().keys()
    assert container.status()["secret_state"] == "read-only"


def test_boot_waits_for_an_api_server_that_is_away_for_20_s(lab):
    pod = lab.proxy(TS_DEST_IP="10.43.0.30")
    with pod.api_outage():
        container = pod.run().await_log("cannot be reached")
        throughout(lambda: container.is_running and container.get("/healthz").status == 503, 20, 0.5)
        assert lab.control.devices() == []
    container.await_started()
    assert pod.secret["device_fqdn"] == pod.device.fqdn
    assert "may not" not in container.log


@pytest.mark.parametrize("hosts", ["", "127.0.0.1 kubernetes.default.svc"], ids=["unresolved", "wrong"])
def test_both_programs_fall_back_to_the_address_in_the_environment(lab, version, hosts):
    pod = lab.proxy(version=version)
    pod.hosts.write_text(f"{hosts}\n")
    pod.start(env={"HTTPS_PROXY": "http://127.0.0.1:9", "NO_PROXY": BRIDGE4})
    assert {"_machinekey", "device_fqdn"} <= pod.secret.read().keys()


def test_the_boot_timeout_names_what_was_waited_for(lab):
    pod = lab.proxy(TS_BOOT_TIMEOUT="2s")
    with pod.api_outage():
        container = pod.run()
        assert container.wait() == 1
    assert "TS_BOOT_TIMEOUT" in container.last_line
    assert "API server" in container.last_line


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("verdict", "seconds"),
    [("reject with tcp reset", 1), ("drop", 1), pytest.param("drop", 600, marks=pytest.mark.soak)],
)
def test_rules_follow_config_while_the_api_server_is_away(lab, verdict, seconds):
    first, second, client = lab.backend("first"), lab.backend("second"), lab.node()
    pod = lab.ingress_replica()
    pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry(("100.100.9.9", first.ipv4))})
    container = pod.start()
    lab.control.approve_routes(pod.device, services={"svc:db": ["100.100.9.9"]})
    assert_reaches(client, "100.100.9.9", first)

    with pod.api_outage(verdict=verdict):
        pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry(("100.100.9.9", second.ipv4))})
        assert_reaches(client, "100.100.9.9", second)
        eventually(lambda: "API server" in container.get("/readyz").text)
        throughout(lambda: container.get("/healthz").status == 200, seconds, 1)
        assert_reaches(client, "100.100.9.9", second)
        assert first.ipv4 in pod.secret["ingress-config.json"]
    eventually(lambda: second.ipv4 in pod.secret["ingress-config.json"])
    container.await_ready()


def test_prefs_that_a_reload_could_not_store_are_stored_after_the_outage(lab, version):
    pod = lab.ingress_replica(version=version)
    container = pod.start()
    with pod.api_outage():
        pod.configure(AdvertiseServices=["svc:db"])
        container.await_log("Now advertising svc:db").await_log("not fully in force")
    eventually(lambda: pod.secret.json(pod.secret["_current-profile"])["AdvertiseServices"] == ["svc:db"])
    container.await_ready()


def test_a_rotated_token_is_picked_up(lab):
    pod = lab.proxy()
    pod.account_volume.put("token", "expired")
    container = pod.run().await_log("answered 401")
    pod.account_volume.set(lab.namespace.account_files(pod.account))
    container.await_started(15)


def test_a_crash_while_the_api_server_is_away_makes_no_second_device(lab, version):
    backend, client = lab.backend(), lab.node()
    pod = lab.proxy(version=version, TS_DEST_IP=backend.ipv4)
    container = pod.start()
    device = pod.device
    with pod.api_outage():
        container.daemon.kill()
        container.await_log("cannot be reached")
        throughout(lambda: container.status()["daemon_pid"] is None, 3)
    container.await_ready()
    assert [each.id for each in lab.control.named("proxy")] == [device.id] == [pod.secret["device_id"]]
    assert_reaches(client, device.ipv4, backend)


def test_a_daemon_that_fell_back_to_memory_is_started_again(lab, version):
    pod = lab.proxy(version=version)
    pod.start().stop()
    device_id = pod.secret["device_id"]
    pod.configure(AuthKey=None)
    # Only its first start finds the API server gone, just after we read the Secret.
    first_time = "mkdir /tmp/once 2>/dev/null && export TS_KUBERNETES_READ_API_SERVER_ADDRESS_FROM_ENV=true"
    real = parts.tailscale(version) / "tailscaled"
    pod.shim("tailscaled", f'{first_time} KUBERNETES_SERVICE_PORT_HTTPS=9; exec {real} "$@"')

    container = pod.start()
    assert container.status()["daemon_restarts"] == 1
    assert pod.secret["device_id"] == device_id
    assert "reissue_authkey" not in pod.secret.read()


def test_leaving_running_withdraws_the_name_and_addresses(lab):
    pod = lab.proxy(TS_DEST_IP="10.43.0.30")
    container = pod.start()
    container.tailscale("down")
    eventually(lambda: not {"device_fqdn", "device_ips"} & pod.secret.read().keys())
    assert pod.secret["device_id"] == pod.device.id
    assert "tailscale down" in container.get("/healthz").text
    container.localapi("prefs", "PATCH", {"WantRunning": True, "WantRunningSet": True})
    eventually(lambda: pod.secret["device_fqdn"] == pod.device.fqdn)


def test_a_status_too_big_for_the_secret_keeps_forwarding_and_says_why(lab):
    pod = lab.ingress_replica()
    services = many_ingress(6000, dual_stack=True)
    pod.proxies.put("ingress-config.json", services)
    container = pod.start().await_log("does not fit in the Secret's 1 MiB")

    claimed = pod.secret.json("ingress-config.json")["configs"]
    assert 4000 < len(claimed) < 6000
    assert claimed.items() <= services.items()
    assert sum("DNAT --to" in rule for rule in pod.rules()) == 12_000
    assert pod.secret["device_fqdn"] == pod.device.fqdn
    assert (container.get("/healthz").status, container.get("/readyz").status) == (200, 503)


def test_the_status_shrinks_when_other_keys_have_taken_its_room(lab):
    pod = lab.ingress_replica()
    container = pod.start()
    pod.secret.patch({"someone-elses": "x" * 950_000})
    pod.proxies.put("ingress-config.json", many_ingress(2000))
    container.await_log("does not fit")
    eventually(lambda: 0 < len(pod.secret.json("ingress-config.json")["configs"]) < 2000)


def test_shutdown_waits_until_the_stored_state_is_whole(lab):
    pod = lab.proxy()
    container = pod.start()
    profiles = pod.secret["_profiles"]
    pod.secret.patch({"_profiles": None})
    daemon = container.daemon
    container.signal(signal.SIGTERM)
    throughout(daemon.is_running, 2)
    pod.secret.patch({"_profiles": profiles})
    assert container.wait(10) == 0


def test_shutdown_does_not_wait_for_an_api_server_that_is_away(lab):
    pod = lab.proxy()
    container = pod.start()
    with pod.api_outage():
        assert container.stop() == 0
    assert "Could not check the state Secret" in container.log


def test_lasting_trouble_becomes_one_event(lab):
    pod = lab.proxy(cluster={"events": True}, TS_TAILNET_TARGET_FQDN=f"nobody.{DOMAIN}")

    def ours():
        return [event for event in lab.namespace.events() if event["source"]["component"] == "containerboot"]

    pod.run()
    (event,) = eventually(ours, 60, 0.5)
    assert (event["type"], event["involvedObject"]["uid"]) == ("Warning", pod.env["POD_UID"])
    assert f"nobody.{DOMAIN} is not found" in event["message"]
    throughout(lambda: ours() == [event], 11, 1)
