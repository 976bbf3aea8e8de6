"""An app behind an exit node, under the real Docker engine and the real kubelet."""

import json
import socket

import pytest
import yaml

from tests.engines import registry
from tests.engines.docker import Project, assert_lasts
from tests.engines.kubelet import Kubernetes, lab_for_a_node, until
from tests.lab.acme import CertificateAuthority
from tests.lab.internet import Internet, Wire, exit_node
from tests.lab.names import DnsServer
from tests.lab.tailnet import AUTH_KEY
from tests.lab.traffic import Backend
from tests.lab.world import BRIDGE4
from tests.support.waiting import eventually, throughout

pytestmark = [pytest.mark.engine, pytest.mark.timeout(1500)]

RECIPE = "recipes/exit-node-client.yaml"
WEB = "nginxinc/nginx-unprivileged:stable"
# From its first moment, it sends by address and by name, and looks another container up by a name and an alias.
BUSY_APP = """
while true; do curl -sm1 http://{address} >/dev/null; sleep 0.05; done &
while true; do curl -sm3 http://example.com; sleep 0.2; done &
while true; do
    for name in db db.internal; do getent hosts $$name >/dev/null && echo found || echo lost; done; sleep 0.2
done
"""


class Outside:
    """A site, an exit node, the DNS servers of both it and the engine's host, and a watch on what leaves that host."""

    def __init__(self, lab, machine):
        internet, self.gate = lab.own(Internet(lab)), exit_node(lab)
        self.address = internet.ipv4
        lab.own(Backend(lab.world, "the site\n", [self.address], 80))
        lab.own(DnsServer(self.gate, "127.0.0.1", {"example.com": self.address}))
        self.hosts_dns = lab.own(DnsServer(lab.world, BRIDGE4, {"example.com": self.address}))
        site = socket.inet_aton(self.address)
        self.wire = lab.own(Wire(machine, lambda frame: frame[30:34] == site or b"\7example\3com" in frame))

    def assert_nothing_leaked(self):
        assert (self.wire.leaks, {name for name in self.hosts_dns.names if "example" in name}) == ([], set())


def fetches(project):
    """How often the app has got the site since it was started."""
    state = project.inspect("app")["State"]
    if "cannot join network namespace" in state["Error"]:  # The engine has tried it before the sidecar.
        project.docker("start", "example-app-1")
    since = project.docker("logs", f"--since={state['StartedAt']}", "example-app-1")
    return since.stdout.count("the site") if state["Running"] else 0


def await_fetches(project):
    before = fetches(project)
    eventually(lambda: fetches(project) > before + 1, 60, 0.3)


def hold_the_app(project):
    """As the manual says."""
    project.add_volume("hold")
    project.change("tailscale", volumes=["hold:/hold"])
    command = project.services["app"]["entrypoint"]
    project.change("app", volumes=["hold:/hold:ro"], entrypoint=["/hold/containerboot-hold"], command=command)


def bare_project(docker, outside):
    sidecar = {
        "image": registry.OURS,
        "environment": {"TS_AUTHKEY": AUTH_KEY, "TS_HOSTNAME": "fetcher", "TS_EXTRA_ARGS": "--exit-node=gate"},
        "cap_add": ["NET_ADMIN"],
        "devices": ["/dev/net/tun"],
        "volumes": ["state:/var/lib/tailscale"],
    }
    app = {
        "image": "curlimages/curl",
        "entrypoint": ["sh", "-c", BUSY_APP.format(address=outside.address)],
        "network_mode": "service:tailscale",
        "depends_on": ["db"],
        "user": "0",
        "init": True,
    }
    database = {"image": WEB, "networks": {"default": {"aliases": ["db.internal"]}}}
    services = {"tailscale": sidecar, "app": app, "db": database}
    path = docker.lab.directory / "bare.yaml"
    restarting = {name: service | {"restart": "unless-stopped"} for name, service in services.items()}
    path.write_text(yaml.safe_dump({"services": restarting, "volumes": {"state": None}}))
    return Project(docker, path)


def test_an_exit_node_alone_leaks_nothing_through_20_starts_20_crashes_and_an_expiry(lab, docker):
    outside = Outside(lab, docker.machine)
    project = bare_project(docker, outside)

    def expire_the_key():
        device = lab.control.device("fetcher")
        with lab.control.busy("register", 503):
            lab.control.edit(device, Expired=True)
            eventually(lambda: "Logging in again" in project.log("tailscale"))
            throughout(lambda: not outside.wire.leaks, 8)
        eventually(lambda: lab.control.edit(device, Expired=False) or project.control("health"), 60, 0.5)
        await_fetches(project)

    for start in range(20):
        project.set_variables(TS_DEBUG_FIREWALL_MODE="nftables" if start % 4 == 3 else "")
        project("up", "--detach")
        await_fetches(project)
        docker("exec", "example-tailscale-1", "killall", "-KILL", "tailscaled")
        eventually(lambda: project.log("tailscale").count("Startup complete") == 2, 60, 0.3)
        await_fetches(project)
        if start == 0:
            expire_the_key()
        assert {*project.log("app").split()} & {"found", "lost"} == {"found"}
        project("down")
    outside.assert_nothing_leaked()


@pytest.mark.parametrize("is_held", [True, False], ids=["held", "not-held"])
def test_20_restarts_of_the_engine_leak_nothing(lab, docker, is_held):
    outside = Outside(lab, docker.machine)
    project = bare_project(docker, outside)
    if is_held:
        hold_the_app(project)
    project("up", "--detach")
    eventually(lambda: fetches(project), 60, 0.3)
    leaking = 0
    for _ in range(20):
        before = len(outside.wire.leaks)
        docker.restart()
        eventually(lambda: fetches(project), 60, 0.3)
        leaking += len(outside.wire.leaks) > before
    assert leaking == 0
    outside.assert_nothing_leaked()


def test_the_recipe(lab, docker):
    outside = Outside(lab, docker.machine)
    project = Project(docker, RECIPE)
    assert_lasts(project, lambda _: fetches(project))
    docker.pull(WEB)
    docker("run", "--detach", "--network=example_default", "--network-alias=db", "--hostname=neighbour", WEB)
    eventually(lambda: project("exec", "app", "curl", "-sS", "http://db:8080").stdout == "neighbour")
    outside.assert_nothing_leaked()


def test_a_public_server_under_dns_gets_the_apps_names_by_the_tunnel_and_finds_the_login_server(lab, docker):
    outside = Outside(lab, docker.machine)
    address = lab.own(Internet(lab)).ipv4
    public = lab.own(DnsServer(lab.world, address, {"example.com": outside.address, "login.test": BRIDGE4}))
    project = Project(docker, RECIPE)
    project.change("tailscale", dns=[address])
    server = lab.control.url.replace(BRIDGE4, "login.test")
    project.set_variables(TS_EXTRA_ARGS=f"--exit-node=gate --login-server={server}", CONTAINERBOOT_KILL_SWITCH="true")
    project("up", "--detach")
    eventually(lambda: fetches(project), 60, 0.3)
    assert public.askers("example.com") == {outside.gate.ipv4}
    outside.assert_nothing_leaked()


@pytest.mark.parametrize("is_held", [True, False], ids=["held", "not-held"])
def test_only_the_hold_keeps_an_app_that_starts_before_the_entrypoint_from_leaking(lab, docker, is_held):
    outside = Outside(lab, docker.machine)
    project = Project(docker, RECIPE)
    project.change("tailscale", command=["sh", "-c", "until [ -e /tmp/go ]; do sleep 0.1; done; exec containerboot"])
    if is_held:
        hold_the_app(project)
    project("up", "--detach")
    if not is_held:
        eventually(lambda: fetches(project) and outside.wire.leaks)
        return
    eventually(lambda: "containerboot-hold: waiting for a healthy node" in project.log("app"))
    throughout(lambda: not fetches(project), 1)
    project("exec", "tailscale", "touch", "/tmp/go")
    eventually(lambda: fetches(project), 60)
    outside.assert_nothing_leaked()


def test_a_pod_resolves_the_clusters_names_and_coredns_sees_no_other():
    with lab_for_a_node() as lab:
        kubernetes = Kubernetes(lab, lab.own(CertificateAuthority(lab)))
        outside, kubectl = Outside(lab, kubernetes.machine), kubernetes.kubectl
        kubectl("create", "namespace", "data")
        kubectl("create", "service", "clusterip", "db", "--tcp=5432", "--namespace=data")
        kubectl("create", "role", "state", "--verb=get,create,update,patch", "--resource=secrets")
        kubectl("create", "rolebinding", "state", "--role=state", "--serviceaccount=default:default")
        env = {
            "TS_AUTHKEY": AUTH_KEY,
            "TS_ENABLE_HEALTH_CHECK": "true",
            "TS_EXTRA_ARGS": f"--login-server={lab.control.url} --exit-node=gate",
        }
        sidecar = {
            "name": "tailscale",
            "image": registry.OURS,
            "restartPolicy": "Always",
            "env": [{"name": name, "value": value} for name, value in env.items()],
            "securityContext": {"privileged": True},
            "readinessProbe": {"httpGet": {"path": "/healthz", "port": 9002}, "periodSeconds": 1},
        }
        fetching = "while true; do curl -sm3 http://example.com; curl -sm3 http://www.example.com; sleep 0.2; done"
        app = {"name": "app", "image": "curlimages/curl", "command": ["sh", "-c", fetching]}
        spec = {"initContainers": [sidecar], "containers": [app], "terminationGracePeriodSeconds": 1}
        kubernetes.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "app"}, "spec": spec})
        kubectl("wait", "--for=condition=Ready", "pod/app", "--timeout=100s")
        until(lambda: "the site" in kubectl("logs", "app", "-c", "app").stdout, 60)

        database = kubernetes.get("service", "db", "--namespace=data")["spec"]["clusterIP"]
        expected = {"kubernetes": "10.43.0.1", "db.data": database, "db.data.svc.cluster.local": database}

        def look_up_all():
            found = (kubectl("exec", "app", "-c", "app", "--", "getent", "hosts", name) for name in expected)
            return dict(zip(expected, (each.stdout.split()[0] for each in found), strict=True))

        assert look_up_all() == expected
        with lab.control.outage():
            kubectl("exec", "app", "-c", "tailscale", "--", "killall", "-KILL", "tailscaled")
            assert look_up_all() == expected
        status = json.loads(
            kubectl("exec", "app", "-c", "tailscale", "--", "containerbootctl", "status", "--json", check=False).stdout
        )
        assert status["daemon_restarts"] == 1
        seen = (kubernetes.machine.directory / "coredns.log").read_text()
        assert "db.data.svc.cluster.local" in seen and "example" not in seen
        outside.assert_nothing_leaked()
