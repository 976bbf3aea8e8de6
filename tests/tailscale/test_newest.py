"""What Tailscale v1.104 and v1.106 and their operator change, shown on v1.102.5 and the strict stand-in."""

import pytest

from containerboot import __version__
from tests.lab import parts
from tests.lab.strict import INITIAL_NETMAP, PEER_CHANGES, RATE_LIMIT, REFUSAL, StrictDaemon
from tests.lab.tailnet import AUTH_KEY, DOMAIN
from tests.lab.traffic import Backend, assert_reaches, tcp_name
from tests.lab.world import BRIDGE6
from tests.support.configs import egress_entry, ingress_entry, site
from tests.support.waiting import eventually

SERVICE = "100.100.9.9"


def warnings(container):
    return [line for line in container.own_lines if "warning" in line]


def test_a_sidecar_serves_its_app_on_a_daemon_that_refuses_the_old_watch(lab):
    client, pod = lab.node(), lab.sidecar(version=parts.NEW, TS_SERVE_CONFIG="/config/serve.json")
    pod.volume("/config").put("serve.json", site("127.0.0.1"))
    lab.own(StrictDaemon(pod))
    lab.own(Backend(pod, "app", ["127.0.0.1"]))
    container = pod.start()

    eventually(lambda: tcp_name(client, pod.device.ipv4, 80, f"sidecar.{DOMAIN}") == "app")
    assert warnings(container) == []
    for bit in (INITIAL_NETMAP, RATE_LIMIT):
        with pytest.raises(AssertionError, match=REFUSAL):
            container.localapi(f"watch-ipn-bus?mask={bit + 2}")


def test_a_proxy_follows_a_tailnet_name_on_the_new_bus(lab):
    old, in_cluster = lab.node("db"), lab.host()
    pod = lab.proxy(version=parts.NEW, TS_TAILNET_TARGET_FQDN=f"db.{DOMAIN}")
    daemon = lab.own(StrictDaemon(pod))
    pod.start()
    assert_reaches(in_cluster, pod.ipv4, old)

    new = lab.node("new")
    lab.control.edit(old.device, Name="gone")
    lab.control.edit(new.device, Name="db")
    assert_reaches(in_cluster, pod.ipv4, new)
    assert daemon.masks[-1] & PEER_CHANGES


def test_an_ingress_replica_carries_a_service_on_the_new_bus(lab):
    backend, client, pod = lab.backend(), lab.node(), lab.ingress_replica(version=parts.NEW)
    daemon = lab.own(StrictDaemon(pod))
    services = {"svc:db": ingress_entry((SERVICE, backend.ipv4))}
    pod.proxies.put("ingress-config.json", services)
    pod.configure(AdvertiseServices=["svc:db"])
    container = pod.start()

    eventually(lambda: pod.secret.json("ingress-config.json")["configs"] == services)
    eventually(lambda: container.advertised == ["svc:db"])
    lab.control.approve_routes(pod.device, services={"svc:db": [SERVICE]})
    assert_reaches(client, SERVICE, backend)
    assert daemon.masks


def test_an_egress_replica_reaches_a_peer_and_a_service_by_name_on_the_new_bus(lab):
    target, in_cluster = lab.node("db", f"--advertise-routes={SERVICE}/32", serves=[SERVICE]), lab.host()
    lab.control.approve_routes(target.device, [f"{SERVICE}/32"])
    lab.control.call("dns", {"ExtraRecords": [{"Name": f"web.{DOMAIN}.", "Value": SERVICE}]})
    pod = lab.egress_replica(version=parts.NEW)
    daemon = lab.own(StrictDaemon(pod))
    pod.configure(acceptRoutes=True)
    services = {"peer": egress_entry(10001, fqdn=f"db.{DOMAIN}"), "service": egress_entry(29999, fqdn=f"web.{DOMAIN}")}
    pod.proxies.put("egress-services", services)
    pod.start().await_ready()

    assert pod.secret.json("egress-services")["services"]["service"]["tailnetTargetIPs"] == [SERVICE]
    for port in (10001, 29999):
        assert_reaches(in_cluster, pod.ipv4, target, port)
    assert daemon.masks[-1] & PEER_CHANGES


def test_a_daemon_that_refuses_every_watch_ends_the_container_within_seconds_naming_both_versions(lab):
    pod = lab.sidecar(version=parts.NEW)
    daemon = lab.own(StrictDaemon(pod, refuse_every_watch=True))
    container = pod.run()

    eventually(lambda: daemon.masks)
    assert container.wait(10) == 1
    for fact in (f"containerboot {__version__}", f"tailscaled {parts.NEW}", REFUSAL):
        assert fact in container.last_line


def test_a_daemon_newer_than_any_known_runs_with_a_warning(lab):
    backend, client = lab.backend(), lab.node()
    pod = lab.proxy(version=parts.NEW, TS_DEST_IP=backend.ipv4)
    lab.own(StrictDaemon(pod, capability=999))
    container = pod.start().await_ready()

    assert_reaches(client, pod.device.ipv4, backend)
    (warning,) = warnings(container)
    assert "capability 999" in warning


def test_a_sidecar_whose_device_is_deleted_says_so_and_logs_in_again(lab):
    pod = lab.sidecar(version=parts.NEW)
    daemon = lab.own(StrictDaemon(pod))
    container, device = pod.start(), pod.device

    daemon.delete_device()
    container.await_log("its device was deleted").await_log("Logging in again")
    eventually(lambda: lab.control.edit(device, Expired=False) or container.get("/healthz").status == 200, interval=0.5)


def test_a_pod_whose_device_is_deleted_says_so_and_asks_for_a_new_key(lab):
    pod = lab.proxy(version=parts.NEW)
    daemon = lab.own(StrictDaemon(pod))
    container = pod.start()
    pod.configure(AuthKey=None)
    container.await_ready()

    daemon.delete_device()
    container.await_log("its device was deleted")
    eventually(lambda: "reissue_authkey" in pod.secret.read())


def test_a_pod_that_may_only_touch_its_own_secret_boots_and_reports_itself(lab):
    pod, namespace = lab.proxy(version=parts.NEW, TS_DEST_IP="10.43.0.30"), lab.namespace
    namespace.create("serviceaccounts", "narrow")
    own_secret = {"resources": ["secrets"], "resourceNames": [pod.name], "verbs": ["get", "patch", "update"]}
    events = {"resources": ["events"], "verbs": ["create", "patch", "get"]}
    namespace.grant("narrow", [{"apiGroups": [""], **rule} for rule in (own_secret, events)])
    pod.account_volume.set(namespace.account_files("narrow"))
    container = pod.start().await_ready()

    stored = pod.secret.read()
    assert (stored["device_id"], stored["device_fqdn"]) == (pod.device.id, pod.device.fqdn)
    assert stored["pod_uid"] == pod.env["POD_UID"]
    assert "_machinekey" in stored
    assert warnings(container) == []


def peer_relay_of_operator_v1_106(lab, version):
    pod = lab.pod("relay-0", version).join_cluster().use_config_file(AuthKey=AUTH_KEY)
    pod.config.set({"cap-152.hujson": pod.config_fields})
    return pod


def test_v1_102_reads_the_only_config_file_of_a_newer_operators_peer_relay(lab):
    pod = peer_relay_of_operator_v1_106(lab, parts.NEW)
    container = pod.start()
    assert container.prefs["ControlURL"] == lab.control.url
    assert pod.secret["device_id"] == pod.device.id


def test_v1_94_is_refused_a_config_file_that_is_too_new_for_it(lab):
    container = peer_relay_of_operator_v1_106(lab, parts.OLD).run()
    assert container.wait() == 1
    assert "cap-152.hujson" in container.last_line
    assert lab.control.devices() == []


def test_a_login_flag_of_v1_106_does_not_stop_an_older_cli(lab):
    pod = lab.sidecar(version=parts.NEW, extra_args="--auth-exchange-attempts=3 --shields-up")
    container = pod.start()
    assert container.status()["node"]["id"] == pod.device.id
    assert container.prefs["ShieldsUp"] is True


@pytest.mark.parametrize(("cluster_traffic", "expected"), [("true", "true"), (None, None)])
def test_serve_listens_on_every_interface_only_for_cluster_traffic(lab, cluster_traffic, expected):
    pod = lab.proxy(version=parts.NEW, TS_SERVE_CONFIG="/etc/tailscaled/proxy/serve-config")
    pod.volume("/etc/tailscaled/proxy").put("serve-config", site("10.43.0.30"))
    container = pod.start(env={"EXPERIMENTAL_ALLOW_PROXYING_CLUSTER_TRAFFIC_VIA_INGRESS": cluster_traffic})
    assert container.daemon.environ().get("TS_SERVE_ALLOW_ALL_INTERFACES") == expected


def test_state_is_kept_in_the_secret_when_the_api_server_has_only_an_ipv6_address(lab, version):
    pod = lab.proxy(version=version, KUBERNETES_SERVICE_HOST=BRIDGE6)
    pod.hosts.write_text("127.0.0.1 localhost\n")
    assert pod.start().stop() == 0
    assert "_machinekey" in pod.secret.read()

    pod.configure(AuthKey=None)
    pod.start()
    assert [device.id for device in lab.control.devices()] == [pod.secret["device_id"]]
