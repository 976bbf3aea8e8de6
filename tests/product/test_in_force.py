"""What was set stays set, what closes access is stored, and nothing that works is restarted."""

import base64
import json
import shlex
import time
from contextlib import suppress

import pytest

from tests.lab import hardships, parts
from tests.lab.acme import CertificateAuthority
from tests.lab.container import OURS
from tests.lab.tailnet import AUTH_KEY, DOMAIN
from tests.lab.traffic import Backend, assert_reaches, request, tcp_name
from tests.support.configs import ingress_entry, site
from tests.support.hurry import hurried
from tests.support.waiting import eventually, throughout

OWN = f"sidecar.{DOMAIN}"
SERVICES = "svc:wiki:tcp:80=8080 svc:db:tcp:5432=8080"


def prefs_on_disk(container):
    state = json.loads(container.path("/var/lib/tailscale/tailscaled.state").read_text())
    return json.loads(base64.b64decode(state[base64.b64decode(state["_current-profile"]).decode()]))


def test_services_are_advertised_again_after_the_key_expires_but_not_one_that_a_person_drained(lab, version):
    lab.control.policy(ReplacesKeys=True)
    pod = lab.sidecar(version=version, CONTAINERBOOT_SERVE=SERVICES)
    container = pod.start().await_log("Now advertising")
    container.tailscale("serve", "drain", "svc:db")
    lab.control.edit(pod.device, Expired=True)
    container.await_log("Logging in again").await_log("Now advertising svc:wiki")
    container.await_ready()
    throughout(lambda: container.advertised == ["svc:wiki"], 2)


@pytest.mark.parametrize("store", ["directory", "Secret"])
def test_services_are_advertised_again_after_the_config_file_changes(lab, version, store):
    pod = lab.sidecar(version=version, CONTAINERBOOT_SERVE=SERVICES).use_config_file(AuthKey=AUTH_KEY)
    if store == "Secret":
        pod.join_cluster()
    container = pod.start().await_log("Now advertising")
    pod.configure(PostureChecking=True)
    container.await_log("Config file reloaded").await_log("Now advertising", times=2).await_ready()
    throughout(lambda: container.advertised == ["svc:db", "svc:wiki"], 3)


@pytest.mark.parametrize("afterwards", [None, "9090"], ids=["removed", "replaced"])
def test_a_funnel_that_is_removed_on_a_full_disk_is_never_public_again(lab, version, afterwards):
    pod = lab.sidecar(version=version, **lab.own(CertificateAuthority(lab)).env)
    disk, env = lab.own(hardships.SmallDisk(pod)), {"CONTAINERBOOT_SERVE": afterwards}
    assert pod.start(env={"CONTAINERBOOT_SERVE": "funnel=8080"}).await_ready().stop() == 0
    with disk.full():
        container = pod.start(env=env).await_log("The serve config is not applied yet")
        eventually(lambda: "AllowFunnel" not in container.serve_config)
        throughout(lambda: container.get("/readyz").status == 503, 4)
        assert container.stop() == 0
    for _ in range(2):
        container = pod.start(env=env).await_ready()
        eventually(lambda container=container: "AllowFunnel" not in container.serve_config)
        container.kill()
    assert "AllowFunnel" not in pod.start(pod.upstream).serve_config


def test_a_route_that_is_removed_on_a_full_disk_keeps_the_node_unready_until_that_is_stored(lab, version):
    pod = lab.sidecar(version=version)
    disk = lab.own(hardships.SmallDisk(pod))
    assert pod.start(env={"TS_ROUTES": "192.0.2.0/24"}).await_ready().stop() == 0
    with disk.full():
        container = pod.start(env={"TS_ROUTES": ""}).await_log("cannot store its state")
        throughout(lambda: container.get("/readyz").status == 503 and not container.prefs["AdvertiseRoutes"], 3)
        assert prefs_on_disk(container)["AdvertiseRoutes"] == ["192.0.2.0/24"]
    assert not prefs_on_disk(container.await_ready())["AdvertiseRoutes"]


def test_a_full_disk_keeps_the_node_unready_for_a_withdrawn_service_but_not_for_an_advertised_one(lab, version):
    pod = lab.sidecar(version=version, CONTAINERBOOT_SERVE=SERVICES)
    disk = lab.own(hardships.SmallDisk(pod))
    assert pod.start().await_log("Now advertising").await_ready().stop() == 0
    with disk.full():
        container = pod.start().await_log("Now advertising svc:db, svc:wiki").await_ready()
        throughout(lambda: container.get("/readyz").status == 200, 1)
    container.tailscale("set", "--accept-routes")  # Any change stores all prefs.
    container.kill()
    with disk.full():
        container = pod.start(env={"CONTAINERBOOT_SERVE": SERVICES.split()[0]}).await_log("not applied yet")
        throughout(lambda: container.get("/readyz").status == 503, 2)
    assert prefs_on_disk(container.await_ready())["AdvertiseServices"] == ["svc:wiki"]


def test_a_full_disk_costs_no_order_of_a_certificate(lab, version):
    ca = lab.own(CertificateAuthority(lab))
    pod = lab.sidecar(version=version, **ca.env)
    disk = lab.own(hardships.SmallDisk(pod))
    assert pod.start().stop() == 0
    pod.plain_volume("/mnt")
    with disk.full():
        container = pod.start(env={"CONTAINERBOOT_CERT_DIR": "/mnt"}).await_log("is full, so none is ordered")
        throughout(lambda: not ca.orders, 7)
    container.await_ready()
    assert ca.orders == {OWN: 1}


def test_a_valid_pair_keeps_the_node_healthy_while_the_ca_refuses(lab, version):
    ca = lab.own(CertificateAuthority(lab))
    pod = lab.sidecar(version=version, CONTAINERBOOT_CERT_DIR="/mnt", **ca.env)
    directory = pod.plain_volume("/mnt")
    assert pod.start().await_ready().stop() == 0
    (pod.state / f"certs/{OWN}.crt").unlink()
    ca.refused.add(OWN)
    container = pod.start().await_log("is still valid").await_ready()
    assert [each["kind"] for each in container.status()["notices"]] == ["certificate"]
    container.stop()
    (directory / "tls.key").unlink()
    assert pod.start().await_log("cannot be obtained").get("/healthz").status == 503


@pytest.mark.parametrize("script", ["{ours} & {step}; wait $!", "({step}; sleep 1000) & exec {ours}"])
def test_after_a_crash_the_container_ends_so_that_a_wrapper_script_runs_again(lab, version, script):
    pod = lab.sidecar(version=version, TS_USERSPACE="false")
    step = f"{OURS}ctl health --wait 30s; ip route flush table 52; echo the step is done"
    script = script.format(ours=" ".join(map(shlex.quote, hurried("lab firewall audit"))), step=step)
    container = pod.run("sh", "-c", script).await_log("the step is done")
    throughout(lambda: container.is_running and "Starting it again" not in container.log, 4)
    container.daemon.kill()
    assert container.wait() == 1
    assert "so the container ends for it to run again" in container.own_lines[-1]


def test_a_pref_that_a_person_changed_holds_after_a_crash(lab, version):
    container = lab.sidecar(version=version, extra_args="--accept-routes").start()
    container.tailscale("set", "--accept-routes=false")
    container.daemon.kill()
    assert container.await_log("Startup complete", times=2).prefs["RouteAll"] is False


def test_the_notice_on_a_funnel_ends_when_that_is_taken_out_while_the_node_is_down(lab, version):
    pod = lab.sidecar(version=version, TS_SERVE_CONFIG="/config/serve.json")
    files, private = pod.volume("/config"), site("127.0.0.1", OWN, 443)
    files.put("serve.json", private | {"AllowFunnel": {f"{OWN}:443": True}})
    container = pod.start(*hurried("lab notices"))
    lab.control.edit(pod.device, Funnel=False)
    container.await_log("Funnel is set for")
    with lab.control.outage():
        container.daemon.kill()
        container.await_log("Starting it again")
        files.put("serve.json", private)
        container.await_log("No longer a notice: funnel")


def test_a_words_path_and_host_mean_to_tailscaled_what_they_mean_to_a_person(lab):
    client, pod = lab.node(), lab.sidecar(version=parts.NEW)
    pod.name_host("unix", lab.backend("far").ipv4)
    lab.own(Backend(pod, "near", ["127.0.0.1"]))
    paths = ["/my%20files", "/a//b", "/c/./d/"]
    words = [*(f"http:80{path}=8080" for path in paths), "tcp:81=unix:8080"]
    pod.start(env={"CONTAINERBOOT_SERVE": " ".join(words)}).await_ready()
    eventually(lambda: tcp_name(client, pod.device.ipv4, 81) == "far")
    asked = ["/my%20files", "/a/b", "/c/d/"]
    assert [request(client, pod.device.ipv4, 80, path, headers={"Host": OWN}).text for path in asked] == ["near"] * 3


def test_two_nodes_on_one_network_both_stay_up(lab, stack):
    pod = lab.sidecar(version=stack[0], TS_USERSPACE="false", TS_DEBUG_FIREWALL_MODE=stack[1])
    first = pod.start(*hurried("lab firewall audit"), env={"TS_TAILSCALED_EXTRA_ARGS": "--tun=ts0 --port=41000"})
    other = {"TS_HOSTNAME": "other", "TS_STATE_DIR": "/var/lib/tailscale/other", "TS_LOCAL_ADDR_PORT": ":9003"}
    second = pod.start(
        *hurried("lab firewall audit"), env=other | {"TS_TAILSCALED_EXTRA_ARGS": "--tun=ts1 --port=41001"}
    )
    throughout(lambda: "Starting it again" not in first.log + second.log, 8)
    assert (first.get("/readyz").status, second.get("/readyz", 9003).status) == (200, 200)


def test_another_programs_routing_rule_is_named_and_costs_no_restart(lab):
    pod = lab.sidecar(TS_USERSPACE="false")
    container = pod.start(*hurried("lab firewall audit")).await_ready()
    throughout(lambda: container.get("/readyz").status == 200, 2)
    pod.sh("ip rule add priority 100 lookup main")
    eventually(lambda: "another program's routing rule comes first" in container.get("/readyz").text)
    pod.sh("ip rule delete priority 100")
    assert container.await_ready().status()["daemon_restarts"] == 0


@pytest.mark.parametrize(("policy", "restarts"), [("ACCEPT", 0), ("DROP", 1)])
def test_a_flush_restarts_a_node_that_forwards_nothing_only_if_its_packets_are_dropped(lab, policy, restarts):
    pod = lab.sidecar(TS_USERSPACE="false", TS_DEBUG_FIREWALL_MODE="iptables")
    container = pod.start(*hurried("lab firewall audit")).await_ready()
    throughout(lambda: container.get("/readyz").status == 200, 2)
    allowed = "iptables -A INPUT -i lo -j ACCEPT; iptables -A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT"
    pod.sh(f"iptables -F; {allowed}; iptables -P INPUT {policy}")
    container.await_log("Startup complete", times=1 + restarts)
    throughout(lambda: container.log.count("Starting it again") == restarts, 5)


@pytest.mark.parametrize(
    ("timers", "seconds"),
    [(["lab deadlock"], 12), pytest.param([], 310, marks=[pytest.mark.soak, pytest.mark.timeout(600)])],
)
def test_a_pause_with_a_status_request_in_flight_costs_no_restart(lab, timers, seconds):
    container = (
        lab.sidecar(version=parts.NEW, TS_TAILSCALED_EXTRA_ARGS="--state=mem:").start(*hurried(*timers)).await_ready()
    )
    daemon, supervisor = container.daemon, container.supervisor
    daemon.suspend()
    with suppress(OSError):
        container.get("/livez", timeout=1)
    supervisor.suspend()
    time.sleep(seconds)
    supervisor.resume()
    time.sleep(1.5)  # A real thaw may also reach us first.
    daemon.resume()
    throughout(daemon.is_running, 7)
    assert container.await_ready().status()["daemon_restarts"] == 0


@pytest.mark.parametrize(
    ("timers", "seconds"),
    [(["lab firewall audit", "firewall patience"], 6), pytest.param([], 75, marks=pytest.mark.soak)],
)
def test_it_keeps_forwarding_while_the_container_has_no_pid_left(lab, stack, timers, seconds):
    client, backend, second = lab.node(), lab.backend(), lab.backend("second")
    pod = lab.ingress_replica(version=stack[0], TS_DEBUG_FIREWALL_MODE=stack[1])
    pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry(("100.100.9.9", backend.ipv4))})
    container = pod.start(*hurried(*timers)).await_ready()
    lab.control.approve_routes(pod.device, services={"svc:db": ["100.100.9.9"]})
    assert_reaches(client, "100.100.9.9", backend)
    with hardships.without_pids(container):
        pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry(("100.100.9.9", second.ipv4))})
        throughout(lambda: container.is_running, seconds)
        # Go ends a program that needs one more thread and gets none, which we cannot prevent.
        assert "Starting it again" in container.log or tcp_name(client, "100.100.9.9") == "backend"
    assert_reaches(client, "100.100.9.9", second)
    container.await_ready()


@pytest.mark.parametrize("daemon_log", [None, "quiet"])
def test_a_launch_that_finds_no_pid_names_the_limit_and_leaks_no_descriptor(lab, daemon_log):
    pod = lab.pod("node", parts.NEW).use_config_file(AuthKey=AUTH_KEY)
    container = pod.start(env={"CONTAINERBOOT_DAEMON_LOG": daemon_log})
    supervisor = container.supervisor
    with hardships.without_pids(container):
        container.daemon.kill()
        container.await_log("Cannot start tailscaled yet")
        assert "(pids)" in container.last_line
        descriptors = supervisor.num_fds()
        time.sleep(4)  # Four more tries.
        eventually(lambda: supervisor.num_fds() <= descriptors, 1)
    container.await_log("Startup complete", times=2)


def test_a_restarted_daemon_that_hangs_before_it_listens_fails_livez_and_is_started_again(lab, version):
    pod = lab.sidecar(version=version)
    hang = pod.directory / "hang"
    pod.shim(
        "tailscaled", f'if rm {hang} 2>/dev/null; then exec sleep 1000; fi; exec {pod.upstream.parent}/tailscaled "$@"'
    )
    container = pod.start(*hurried("lab listening"))
    hang.touch()
    container.daemon.kill()
    eventually(lambda: "has not opened its socket" in container.get("/livez").text)
    container.await_log("Startup complete", times=2).await_ready()
    assert container.get("/livez").status == 200
