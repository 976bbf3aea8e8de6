"""A repair, a start or a probe of ours breaks nothing that works."""

import re
import shutil
import subprocess
import time

import pytest

from tests.lab import parts
from tests.lab.container import CONTROL, OURS
from tests.lab.internet import exit_node
from tests.lab.tailnet import AUTH_KEY, DOMAIN
from tests.lab.traffic import Backend, Database, Repeating, assert_reaches, tcp_name
from tests.support.configs import ingress_entry, site
from tests.support.hurry import hurried
from tests.support.native import build
from tests.support.waiting import eventually, throughout

OFTEN = hurried("lab firewall audit", "lab watchdog")
WIKI, WIKI_ADDRESS, DB_ADDRESS = f"wiki.{DOMAIN}", "100.100.9.1", "100.100.9.9"
FLUSH_ALL = "iptables -F; iptables -t nat -F; nft flush ruleset"


@pytest.mark.parametrize("flush", [FLUSH_ALL, "ip route flush table 52"], ids=["firewall", "routes"])
def test_traffic_returns_after_a_second_flush_that_lands_in_the_restart_for_the_first(lab, flush):
    """Under Tailscale's entrypoint the first flush is never repaired."""
    backend, client = lab.backend(), lab.node()
    pod = lab.sidecar(version=parts.NEW, TS_USERSPACE="false", TS_DEST_IP=backend.ipv4)
    # Our look at the new tailscaled's rules waits at this gate, until the test has flushed them.
    gate = pod.directory / "gate"
    real = shutil.which("iptables-legacy-save", path=parts.SYSTEM_PATH)
    pod.shim("iptables-legacy-save", f'while [ -e {gate} ]; do sleep 0.1; done; exec {real} "$@"')
    pod.shim("tailscaled", f'[ ! -e {gate}.next ] || mv {gate}.next {gate}; exec {pod.upstream.parent}/tailscaled "$@"')
    container = pod.start(*OFTEN).await_ready()
    assert_reaches(client, pod.device.ipv4, backend)

    gate.with_suffix(".next").touch()
    pod.sh(flush)
    container.await_log("Node state: Running", times=2)
    eventually(
        lambda: "ts-postrouting" in pod.sh("iptables -t nat -S POSTROUTING") and pod.sh("ip route show table 52")
    )
    pod.sh(flush)
    gate.unlink()
    container.await_log("Starting it again.", times=2).await_log("Startup complete", times=3).await_ready()
    assert_reaches(client, pod.device.ipv4, backend)


def replica_with_a_site(lab, client, backend, forwards):
    pod = lab.ingress_replica(version=parts.NEW)
    pod.configure(AdvertiseServices=["svc:wiki", "svc:db"])
    pod.proxies.set(
        {"serve-config.json": {"Services": {"svc:wiki": site(backend.ipv4, WIKI)}}, "ingress-config.json": forwards}
    )
    container = pod.start(*OFTEN).await_ready()
    lab.control.approve_routes(pod.device, services={"svc:wiki": [WIKI_ADDRESS], "svc:db": [DB_ADDRESS]})
    eventually(lambda: tcp_name(client, WIKI_ADDRESS, 80, WIKI) == backend.name)
    return pod, container


def test_a_replica_with_only_sites_answers_through_a_flush_while_the_api_server_is_away(lab):
    """So it does under Tailscale's entrypoint."""
    backend, client = lab.backend(), lab.node()
    pod, container = replica_with_a_site(lab, client, backend, {})
    with pod.api_outage():
        pod.sh(FLUSH_ALL)
        throughout(lambda: tcp_name(client, WIKI_ADDRESS, 80, WIKI) == backend.name, 4)
    throughout(lambda: "Starting it again" not in container.log, 3)
    container.await_ready()


@pytest.mark.parametrize("server", ["API server", "control server"])
def test_a_repair_waits_for_the_server_that_a_restart_needs_and_the_sites_answer_meanwhile(lab, server):
    """Tailscale's entrypoint keeps the sites too, and never repairs the forward."""
    backend, client = lab.backend(), lab.node()
    forwards = {"svc:db": ingress_entry((DB_ADDRESS, backend.ipv4))}
    pod, container = replica_with_a_site(lab, client, backend, forwards)
    with pod.api_outage() if server == "API server" else lab.world.outage(lab.control.port, source=pod):
        if server == "control server":
            lab.control.call("restart")
            eventually(lambda: "control server is not talking" in container.get("/readyz").text)
        pod.sh(FLUSH_ALL)
        eventually(lambda: f"started again once the {server} answers" in container.get("/readyz").text)
        throughout(lambda: tcp_name(client, WIKI_ADDRESS, 80, WIKI) == backend.name, 2)
    container.await_log("Startup complete", 90, times=2).await_ready()
    assert_reaches(client, DB_ADDRESS, backend)


def test_with_iptables_nft_and_no_nft_a_proxy_is_ready_with_no_restart(lab):
    """So it is under Tailscale's entrypoint."""
    backend, client = lab.backend(), lab.node()
    pod = lab.sidecar(version=parts.NEW, TS_USERSPACE="false", TS_DEST_IP=backend.ipv4)
    for name in ("iptables", "ip6tables"):
        (pod.programs / name).symlink_to(shutil.which(f"{name}-nft", path=parts.SYSTEM_PATH))
    container = pod.start(*OFTEN, prepare=f"mount --bind /dev/null {shutil.which('nft', path=parts.SYSTEM_PATH)}")
    assert_reaches(client, pod.device.ipv4, backend)
    assert "ts-forward" in pod.sh("nft list ruleset")
    container.await_ready()
    throughout(lambda: container.get("/readyz").status == 200, 4)
    assert "Starting it again" not in container.log
    assert container.exec(CONTROL, "doctor").returncode == 0


def test_a_start_beside_the_hosts_own_tailscale_is_refused_and_leaves_its_rules(lab):
    """Under Tailscale's entrypoint the host's node loses them."""
    host = lab.node("host", TS_DEBUG_FIREWALL_MODE="iptables")
    rules = eventually(lambda: "ts-input" in (listed := host.sh("iptables -S; iptables -t nat -S")) and listed)
    container = host.run(env={"TS_USERSPACE": "false", "TS_EXTRA_ARGS": f"--login-server={lab.control.url}"})
    assert container.wait() == 1
    assert "another tailscaled on this network has it" in container.last_line
    assert host.sh("iptables -S; iptables -t nat -S") == rules


def test_a_tunnel_that_was_made_beforehand_and_that_nobody_holds_is_used(lab):
    pod = lab.sidecar(version=parts.NEW, TS_USERSPACE="false")
    pod.start(prepare="mkdir /dev/net; mknod /dev/net/tun c 10 200; ip tuntap add tailscale0 mode tun").await_ready()


def test_without_net_admin_a_database_still_sees_no_connection_and_a_dead_web_server_is_named(lab):
    """The newest kernels then forbid the filter that keeps a handshake unfinished."""
    host = lab.host()
    database = lab.own(Database(host))
    words = f"tcp:3306={host.ipv4}:3306 http:80={host.ipv4}:9"
    pod = lab.sidecar(version=parts.NEW, CONTAINERBOOT_SERVE=words)
    container = pod.start(*hurried("lab notices", "probes"), wrap=["setpriv", "--bounding-set=-net_admin"])
    container.await_log(":9', takes no connection")
    throughout(lambda: not database.was_seen(), 2)
    assert ":3306', takes no connection" not in container.log


def test_a_database_sees_no_connection_from_a_probe_even_while_we_are_held_up(lab):
    """Tailscale's entrypoint makes no probe. A pause is what a low CPU limit comes to."""
    host = lab.host()
    database = lab.own(Database(host))
    pod = lab.sidecar(version=parts.NEW, CONTAINERBOOT_SERVE="tcp:3306=db:3306", TS_ENABLE_METRICS="true")
    pod.name_host("db", host.ipv4)
    container = pod.start(*hurried("lab notices", "probes")).await_ready()
    supervisor, series = container.supervisor, 'backend_up{service="port 3306",backend="tcp://db:3306"}'

    def stutter():
        supervisor.suspend()
        time.sleep(0.25)  # Longer than the kernel delays any ACK.
        supervisor.resume()

    with Repeating(stutter, 0.002):
        throughout(lambda: not database.was_seen(), 5)
    assert container.metrics()[series] == 1
    assert container.exec(CONTROL, "doctor").returncode == 0 and not database.was_seen()
    database.close()
    eventually(lambda: container.metrics()[series] == 0)


def test_health_finds_the_socket_that_a_wrapper_script_has_chosen(lab):
    """Tailscale's image has no HEALTHCHECK to fail."""
    pod = lab.sidecar(version=parts.NEW)
    build(pod.programs, "control", f'-DPYTHON_COMMANDS="{CONTROL}"')
    container = pod.start("sh", "-c", f"export TS_SOCKET=/dev/shm/mine.sock; exec {OURS}")
    assert container.exec("control", "health").stdout == "ok\n"
    assert container.await_ready().status()["node"]["id"] == pod.device.id
    assert container.exec("control", "health", env={"TS_SOCKET": "/tmp/second.sock"}).returncode == 1


@pytest.mark.parametrize("program", ["launch", "control"])
def test_a_program_that_is_copied_alone_says_what_it_lacks(lab, program):
    paths = ('-DPYTHON_ENTRYPOINT="/absent"', '-DPYTHON_COMMANDS="/absent"')
    done = subprocess.run([build(lab.directory, program, *paths), "check"], capture_output=True, text=True)
    assert done.returncode == 1 and "needs /opt/containerboot from its image" in done.stderr
    assert (parts.CHECKOUT / re.search(r"examples/\S+", done.stderr)[0]).exists()


def test_what_tailscales_entrypoint_starts_with_does_not_stop_ours(lab):
    """It takes `yes` for off, and so needs no port; and it falls back to the second choice of --tun."""
    env = {"TS_USERSPACE": "false", "TS_TAILSCALED_EXTRA_ARGS": "--tun=tailscale0,userspace-networking"}
    pod = lab.sidecar(version=parts.NEW, TS_ENABLE_HEALTH_CHECK="yes", **env)
    lab.own(Backend(pod, "app", ["127.0.0.1"], 9002))
    container = pod.start(wrap=["setpriv", "--bounding-set=-net_admin"])
    assert container.exec(CONTROL, "health").stdout == "ok\n"
    assert "lacks NET_ADMIN" in container.log and "already listens on that port" in container.log


def test_a_serve_files_services_are_advertised_beside_a_config_file_as_under_tailscales_entrypoint(lab):
    pod = lab.pod("node", parts.NEW).use_config_file(AuthKey=AUTH_KEY)
    pod.volume("/config").put("serve.json", {"Services": {"svc:wiki": site("127.0.0.1", WIKI)}})
    for entrypoint in (pod.upstream, OURS):
        container = pod.start(entrypoint, env={"TS_SERVE_CONFIG": "/config/serve.json"})
        eventually(lambda container=container: container.advertised == ["svc:wiki"])
        container.kill()


def test_a_kill_switch_that_cannot_be_removed_is_named(lab):
    exit_node(lab)
    pod = lab.sidecar(version=parts.NEW)
    closed = {"TS_USERSPACE": "false", "CONTAINERBOOT_KILL_SWITCH": "true"}
    assert pod.start(env=closed | {"TS_EXTRA_ARGS": f"{pod.login_server} --exit-node=gate"}).stop() == 0
    pod.run(wrap=["setpriv", "--bounding-set=-net_admin"]).await_log("cannot be removed without NET_ADMIN")
