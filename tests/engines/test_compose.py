"""Each Compose file in examples/, under the real `docker compose`."""

import errno
import json
import re
import socket
from pathlib import Path

import pytest
import yaml

from tests.engines.docker import EXAMPLES, Docker, Project
from tests.lab.internet import DnsServer, Internet, Wire, exit_node
from tests.lab.tailnet import AUTH_KEY, DOMAIN
from tests.lab.traffic import Backend, Database, tcp_name
from tests.lab.world import BRIDGE4
from tests.support.waiting import eventually, throughout

pytestmark = [pytest.mark.engine, pytest.mark.timeout(900)]

README = EXAMPLES.parent / "README.md"


@pytest.fixture
def docker(lab, ca):
    return Docker(lab, ca)


def host_name(project, service):
    """What the stand-in for nginx answers."""
    return project.docker("exec", f"example-{service}-1", "hostname").stdout.strip()


def assert_lasts(project, carries, approve=lambda device: None):
    """`carries` is given the device, and must come true after each thing that happens to a project."""
    control, name = project.docker.lab.control, project.services["tailscale"]["environment"]["TS_HOSTNAME"]

    def change_a_variable():
        project.set_variables(CONTAINERBOOT_LOG_LEVEL="debug")
        project("up", "--detach")
        eventually(lambda: "debug: " in project.log("tailscale"))

    project("up", "--detach")
    approve(device := control.device(name))
    for event in (
        lambda: project.control("check"),
        lambda: project("restart", "tailscale"),
        change_a_variable,
        lambda: (project("down"), project("up", "--detach")),
        project.docker.restart,
    ):
        event()
        project.await_ready()
        eventually(lambda: carries(device), 60, 0.5)
        assert [
            line for line in project.log("tailscale").splitlines() if "boot: " in line and "warning: " in line
        ] == []
    eventually(lambda: project.inspect("tailscale")["State"]["Health"]["Status"] == "healthy", 60, 1)
    assert [each.id for each in control.named(name)] == [device.id]


def test_every_compose_file_has_a_test():
    for path in (EXAMPLES / "compose.yaml", *(EXAMPLES / "recipes").iterdir()):
        assert f'"{path.relative_to(EXAMPLES)}"' in Path(__file__).read_text()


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


class ExitNodeClient:
    """The recipe, with a site and a public DNS server to reach, and a watch on all that leaves the engine's host."""

    def __init__(self, lab, docker):
        internet, self.gate = lab.own(Internet(lab)), exit_node(lab)
        lab.own(Backend(lab.world, "the site\n", [internet.ipv4], 80))
        self.public_dns = lab.own(DnsServer(lab.world, internet.ipv4, answer=internet.ipv4))
        lab.own(DnsServer(lab.world, BRIDGE4, answer=internet.ipv4))  # The host's own.
        outside = socket.inet_aton(internet.ipv4)
        self.wire = lab.own(Wire(docker.machine, lambda frame: frame[30:34] == outside or b"\7example\3com" in frame))
        self.project = Project(docker, "recipes/exit-node-client.yaml", PUBLIC_DNS=internet.ipv4)

    def has_fetched_since_its_start(self, _=None):
        state = self.project.inspect("app")["State"]
        if "cannot join network namespace" in state["Error"]:  # The engine has tried it before the sidecar.
            self.project.docker("start", "example-app-1")
        since = self.project.docker("logs", f"--since={state['StartedAt']}", "example-app-1")
        return state["Running"] and "the site" in since.stdout

    def assert_nothing_leaked(self):
        assert self.wire.leaks == []
        assert self.public_dns.askers("example") == {self.gate.ipv4}


def test_an_exit_node_client(lab, docker):
    recipe = ExitNodeClient(lab, docker)
    assert_lasts(recipe.project, recipe.has_fetched_since_its_start)
    docker.pull(web := "nginxinc/nginx-unprivileged:stable")
    docker("run", "--detach", "--network=example_default", "--network-alias=db", "--hostname=neighbour", web)
    eventually(lambda: recipe.project("exec", "app", "curl", "-sS", "http://db:8080").stdout == "neighbour")
    recipe.assert_nothing_leaked()


def test_the_exit_node_client_leaks_nothing_in_20_restarts_of_the_engine(lab, docker):
    recipe = ExitNodeClient(lab, docker)
    recipe.project("up", "--detach")
    for _ in range(20):
        eventually(recipe.has_fetched_since_its_start, 60, 0.3)
        docker.restart()
    eventually(recipe.has_fetched_since_its_start, 60, 0.3)
    recipe.assert_nothing_leaked()


@pytest.mark.parametrize("is_held", [True, False], ids=["held", "not-held"])
def test_only_the_hold_keeps_an_app_that_starts_first_from_leaking(lab, docker, is_held):
    recipe = ExitNodeClient(lab, docker)
    project = recipe.project
    project.change("tailscale", command=["sh", "-c", "until [ -e /tmp/go ]; do sleep 0.1; done; exec containerboot"])
    if not is_held:
        project.change("app", entrypoint=["env"])
    project("up", "--detach")
    if not is_held:
        eventually(lambda: recipe.has_fetched_since_its_start() and recipe.wire.leaks)
        return
    eventually(lambda: "containerboot-hold: waiting for a healthy node" in project.log("app"))
    throughout(lambda: not recipe.has_fetched_since_its_start(), 1)
    project("exec", "tailscale", "touch", "/tmp/go")
    eventually(recipe.has_fetched_since_its_start, 60)
    recipe.assert_nothing_leaked()
