"""Each Compose file in examples/, under the real `docker compose`."""

import errno
import json
import re
from pathlib import Path

import pytest
import yaml

from tests.engines.docker import EXAMPLES, Project, assert_lasts
from tests.lab.names import DnsServer
from tests.lab.tailnet import AUTH_KEY, DOMAIN
from tests.lab.traffic import Backend, Database, tcp_name
from tests.support.waiting import eventually, throughout

pytestmark = [pytest.mark.engine, pytest.mark.timeout(900)]

README = EXAMPLES.parent / "README.md"


def host_name(project, service):
    """What the stand-in for nginx answers."""
    return project.docker("exec", f"example-{service}-1", "hostname").stdout.strip()


def test_every_compose_file_has_a_test():
    for path in (EXAMPLES / "compose.yaml", *(EXAMPLES / "recipes").iterdir()):
        assert f'"{path.relative_to(EXAMPLES)}"' in "".join(
            each.read_text() for each in Path(__file__).parent.glob("test_*.py")
        )


def test_a_web_app(docker, ca, client):
    project = Project(docker, "compose.yaml")
    assert_lasts(project, lambda device: ca.fetch(client, device.ipv4, f"app.{DOMAIN}") == host_name(project, "app"))


def test_the_readmes_file_lasts_through_restarts_and_keeps_a_peer_from_a_port_that_is_not_served(docker, ca, client):
    (shown,) = (
        text for text in re.findall(r"(?s)```yaml\n(.*?)```", README.read_text()) if text.startswith("services:")
    )
    (docker.lab.directory / "readme.yaml").write_text(shown)
    assert yaml.safe_load(shown) == yaml.safe_load((EXAMPLES / "compose.yaml").read_text())
    project = Project(docker, docker.lab.directory / "readme.yaml")
    project("up", "--detach")
    device = docker.lab.control.device("app")
    for event in (list, lambda: docker("restart", "example-tailscale-1"), docker.restart):
        event()
        project.await_ready()
        eventually(lambda: ca.fetch(client, device.ipv4, f"app.{DOMAIN}") == host_name(project, "app"), 60, 0.5)
        with pytest.raises(ConnectionRefusedError):
            tcp_name(client, device.ipv4, 8080)  # The app's own port.
    assert [each.id for each in docker.lab.control.named("app")] == [device.id]


def test_a_sidecar_in_its_apps_network_follows_a_restart_of_the_app(docker, client):
    project = Project(docker, "compose.yaml")
    project.change("tailscale", network_mode="service:app")
    project.set_variables(CONTAINERBOOT_SERVE="tcp:80=8080")
    project("up", "--detach")
    address = docker.lab.control.device("app").ipv4
    eventually(lambda: tcp_name(client, address, 80) == host_name(project, "app"), 60)
    docker("restart", "example-app-1")
    eventually(lambda: "so that its restart policy joins the new network" in project.log("tailscale"), 60, 1)
    eventually(lambda: tcp_name(client, address, 80) == host_name(project, "app"), 60, 0.5)


@pytest.mark.parametrize("capabilities", [[], ["NET_ADMIN"]], ids=["default", "NET_ADMIN"])
def test_a_database_sees_no_probe_under_a_cpu_limit_of_50m(lab, docker, capabilities):
    database = lab.own(Database(host := lab.host()))
    project = Project(docker, "compose.yaml")
    project.change("tailscale", cap_add=capabilities)
    project.set_variables(CONTAINERBOOT_SERVE=f"tcp:3306={host.ipv4}:3306", TS_ENABLE_METRICS="true")
    project("up", "--detach")
    project.await_ready()
    docker("update", "--cpus=0.05", "example-tailscale-1")
    for _ in range(3):
        scraped = project("exec", "tailscale", "wget", "-qO-", "http://127.0.0.1:9002/metrics").stdout
        throughout(lambda: not database.was_seen(), 11)  # A probe's result serves for 10 s.
    verdicts = re.findall(r"(?m)^containerboot_backend_up\S.* (\S+)$", scraped)
    assert verdicts == ["1.0"] or (verdicts == [] and not capabilities)  # A new kernel may forbid an unseen probe.


def test_other_containers(docker, ca, client):
    project = Project(docker, "recipes/other-containers.yaml")

    def carries(device):
        answers = [ca.fetch(client, device.ipv4, f"shop.{DOMAIN}", path=path) for path in ("/", "/api")]
        return answers == [host_name(project, "web"), host_name(project, "api")]

    assert_lasts(project, carries)


def test_a_service(lab, docker, ca, client):
    lab.control.call("dns", {"CertDomains": [f"wiki.{DOMAIN}"]})
    project = Project(docker, "recipes/service.yaml")
    assert_lasts(
        project,
        lambda _: ca.fetch(client, "100.100.9.1", f"wiki.{DOMAIN}") == host_name(project, "web"),
        lambda device: lab.control.approve_routes(device, services={"svc:wiki": ["100.100.9.1"]}),
    )


def test_funnel(docker, ca, client):
    project = Project(docker, "recipes/funnel.yaml")
    assert_lasts(project, lambda device: ca.fetch(client, device.ipv4, f"blog.{DOMAIN}") == host_name(project, "web"))
    served = json.loads(project("exec", "tailscale", "tailscale", "serve", "status", "--json").stdout)
    assert served["AllowFunnel"] == {f"blog.{DOMAIN}:443": True}


def test_headscale(lab, docker, client):
    lab.control.policy(NoHTTPS=True)
    project = Project(docker, "recipes/headscale.yaml")
    assert_lasts(project, lambda device: tcp_name(client, device.ipv4, 80, "app") == host_name(project, "web"))


def test_a_subnet_router(lab, docker, client):
    printer = lab.host()
    printer.sh("ip addr add 192.168.1.9/32 dev eth0")
    lab.own(Backend(printer, "printer", ["192.168.1.9"]))
    docker.machine.sh("ip route add 192.168.1.0/24 dev eth0")
    assert_lasts(
        Project(docker, "recipes/subnet-router.yaml"),
        lambda _: tcp_name(client, "192.168.1.9") == "printer",
        lambda device: lab.control.approve_routes(device, ["192.168.1.0/24"]),
    )


def test_an_ephemeral_job_logs_out_after_each_run(lab, docker):
    """It keeps no state and ends by itself, so each run is a device of its own."""
    lab.node("db")
    project = Project(docker, "recipes/ephemeral-job.yaml")
    events = (list, lambda: project.set_variables(TS_HOSTNAME="task"), lambda: project("down"), docker.restart)
    for event in events:
        event()
        project("up", "--exit-code-from", "job")
        assert project.log("job").count("db") >= 1
        assert "Logged out" in project.log("tailscale").rpartition("Stop signal received")[2]


def test_the_image_logs_in_on_a_kernel_with_no_memfd(docker):
    absent = {"names": ["memfd_create"], "action": "SCMP_ACT_ERRNO", "errnoRet": errno.ENOSYS}
    profile = docker.machine.write("/run/old.json", {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [absent]})
    docker.lab.control.policy(AuthKey=AUTH_KEY)
    project = Project(docker, "compose.yaml")
    project.change("tailscale", security_opt=[f"seccomp={profile}"])
    project("up", "--detach")
    project.await_ready()
    tried = project("exec", "tailscale", "python3", "-c", "import os; os.memfd_create('a')", check=False)
    assert "Function not implemented" in tried.stderr


def test_a_dead_backend_is_in_the_log_with_nobody_asking(docker):
    project = Project(docker, "recipes/other-containers.yaml")
    project("up", "--detach")
    project.await_ready()
    project("stop", "api")
    eventually(lambda: "'http://api:8080', takes no connection" in project.log("tailscale"), 90, 1)
    assert "dead network" not in project.log("tailscale")


def test_an_app_that_a_restart_of_the_sidecar_left_behind_is_named(docker, ca, client):
    project = Project(docker, "compose.yaml")
    project.change("app", network_mode="service:tailscale")
    project.set_variables(CONTAINERBOOT_SERVE="8080")
    project("up", "--detach")
    project.await_ready()
    docker("restart", "example-tailscale-1")
    eventually(lambda: "has left it in a dead network: restart it too" in project.log("tailscale"), 60, 1)
    docker("restart", "example-app-1")
    address = docker.lab.control.device("app").ipv4
    eventually(lambda: ca.fetch(client, address, f"app.{DOMAIN}") == host_name(project, "app"))


@pytest.mark.parametrize("firewall", ["iptables", "nftables"])
def test_with_accept_dns_a_backends_name_resolves_in_a_tailnet_with_its_own_resolvers(
    lab, docker, ca, client, firewall
):
    resolver = lab.own(DnsServer(client, client.device.ipv4, {"example.com": "198.51.100.7"}))
    project = Project(docker, "recipes/other-containers.yaml")
    project.change("tailscale", cap_add=["NET_ADMIN"], devices=["/dev/net/tun"])
    project.change("api", networks={"default": {"aliases": ["api.internal"]}})
    project.set_variables(TS_USERSPACE="false", TS_ACCEPT_DNS="true", TS_DEBUG_FIREWALL_MODE=firewall)
    settings = {"Proxied": True, "Resolvers": [{"Addr": resolver.address}], "CertDomains": [f"shop.{DOMAIN}"]}
    lab.control.call("dns", settings)
    project("up", "--detach")
    project.await_ready()
    address = lab.control.device("shop").ipv4
    eventually(lambda: ca.fetch(client, address, f"shop.{DOMAIN}") == host_name(project, "web"))

    def look_up(name):
        return project("exec", "tailscale", "getent", "ahostsv4", name).stdout.split()[0]

    assert [look_up("client"), look_up("example.com")] == [client.device.ipv4, "198.51.100.7"]
    assert look_up("api.internal") == look_up("api")
