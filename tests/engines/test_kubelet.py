"""The image under a real kubelet: the operator's Pods, and the examples that need no operator."""

import json
import re

import pytest
import yaml

from containerboot import __version__
from tests.engines import registry, workloads
from tests.engines.kubelet import Kubernetes, lab_for_a_node, until
from tests.engines.workloads import EXAMPLES, assert_replica_serves
from tests.lab import parts
from tests.lab.image import COMMIT
from tests.lab.load import LOADS, Visitors, answered
from tests.lab.tailnet import AUTH_KEY, DOMAIN
from tests.lab.traffic import PORT, request, tcp_name
from tests.support.adoption import kustomize_operator

pytestmark = [pytest.mark.engine, pytest.mark.timeout(1500)]

MEMORY_FILES = ("limit_in_bytes", "max_usage_in_bytes", "oom_control")


@pytest.fixture
def lab():
    with lab_for_a_node() as lab:
        yield lab


@pytest.fixture
def kubernetes(lab, ca):
    return Kubernetes(lab, ca)


def commands_of_the_manual():
    section = (parts.CHECKOUT / "docs/switching.md").read_text().split("\n## ")[1]
    assert section.startswith("With the operator")
    return re.findall(r"(?s)```sh\n(.*?)```", section)


def test_the_manual_switches_every_proxy_to_our_image_and_back(lab, kubernetes, ca, client):
    lab.node("db")
    kubernetes.install_operator()
    groups = {"one": ("ingress", 1), "two": ("ingress", 2), "out": ("egress", 2)}
    kubernetes.apply(workloads.web_pod(), *(workloads.proxy_group(name, *spec) for name, spec in groups.items()))
    kubernetes.apply(workloads.proxy_group("api", "kube-apiserver", 0, kubeAPIServer={"mode": "noauth"}))
    kubernetes.apply(
        workloads.load_balancer("web"),
        workloads.https_ingress("wiki", "one", "web"),
        workloads.https_ingress("shop", "two", "web"),
        workloads.load_balancer("mail", "two"),
        workloads.egress_service("db", "out"),
    )

    def assert_traffic_flows():
        until(lambda: tcp_name(client, lab.control.device("web").ipv4) == "web")
        assert_replica_serves(lab, "one-0", "wiki", lambda address: ca.fetch(client, address, f"wiki.{DOMAIN}"))
        for replica in ("two-0", "two-1"):
            assert_replica_serves(lab, replica, "shop", lambda address: ca.fetch(client, address, f"shop.{DOMAIN}"))
            assert_replica_serves(lab, replica, "mail", lambda address: tcp_name(client, address))
        fetch = ["exec", "web", "--", "wget", "-qO-", "-T3", f"http://db:{PORT}"]
        until(lambda: kubernetes.kubectl(*fetch).stdout == "db")

    def images():
        specs = [pod["spec"] for pod in workloads.proxies(kubernetes)]
        assert len(specs) == 6
        return sorted(each["image"] for spec in specs for each in (*spec["initContainers"], *spec["containers"]))

    def run(commands):
        return kubernetes.shell(commands, timeout=660).stdout

    assert_traffic_flows()
    devices, orders = {each.id: each.fqdn for each in lab.control.devices()}, dict(ca.orders)
    home = kubernetes.machine.directory
    (home / "proxyclass.yaml").write_text(yaml.safe_dump(workloads.proxy_class(memory="96Mi", cpu="500m")))
    record, check, switch_one, switch_the_rest, go_back = commands_of_the_manual()

    run(record)
    before = json.loads((home / "before.json").read_text())["proxies"]
    (digest,) = {each["image_digest"] for each in before}
    assert re.fullmatch(r"docker.io/tailscale/tailscale@sha256:[0-9a-f]{64}", digest)
    assert {(each["image"], each["tailscale_version"], each["well"]) for each in before} == {
        ("tailscale/tailscale:stable", parts.NEW.rpartition(".")[0], True)
    }
    run(check)

    assert "6 of 6 well" in run(switch_one)
    assert images().count(registry.OURS) == 2
    assert "6 of 6 well" in run(switch_the_rest)
    assert set(images()) == {registry.OURS}
    left_alone = kubernetes.get("proxygroup", "api")  # It runs another program, and our class would make it invalid.
    assert "proxyClass" not in left_alone["spec"] and "ProxyGroupInvalid" not in json.dumps(left_alone["status"])
    ours = json.loads(run("containerbootctl fleet -n tailscale --json"))["proxies"]
    assert {(each["version"], each["tailscale_version"]) for each in ours} == {(__version__, parts.NEW)}
    assert {each["commit"] for each in ours} == {COMMIT}
    assert run("containerbootctl fleet -n tailscale").count(f" {__version__}+{COMMIT[:7]} ") == 6
    assert_traffic_flows()
    for each in ours:
        kubernetes.kubectl("exec", "--namespace=tailscale", each["name"], "--", "containerbootctl", "doctor")

    assert "6 of 6 well" in run(go_back)
    assert set(images()) == {digest}
    assert_traffic_flows()
    assert {each.id: each.fqdn for each in lab.control.devices()} == devices
    assert ca.orders == orders


def test_the_kustomize_component_switches_every_proxy(lab, kubernetes, client):
    kubernetes.install_operator()
    kubernetes.apply(workloads.web_pod(), workloads.load_balancer("web"), workloads.proxy_group("out", "egress", 1))
    until(lambda: tcp_name(client, lab.control.device("web").ipv4) == "web" and lab.control.device("out-0"))
    devices, home = {each.id for each in lab.control.devices()}, kubernetes.machine.directory
    kustomize_operator(home / "operator", kubernetes.operator_documents(), registry.OURS)
    kubernetes.shell("kubectl kustomize operator | kubectl apply --server-side -f -")

    def runs_ours():
        specs = [pod["spec"] for pod in workloads.proxies(kubernetes)]
        images = [each["image"] for spec in specs for each in (*spec["initContainers"], *spec["containers"])]
        return images == [registry.OURS] * 4 and kubernetes.shell("containerbootctl fleet -n tailscale").stdout

    until(lambda: "2 of 2 well" in (runs_ours() or ""))
    until(lambda: tcp_name(client, lab.control.device("web").ipv4) == "web")
    assert {each.id for each in lab.control.devices()} == devices


def test_an_ingress_replica_with_20_services_lives_within_96_mib(lab, kubernetes, ca, client):
    kubernetes.install_operator()
    kubernetes.apply(workloads.web_pod(), workloads.service("web"))
    kubernetes.apply(workloads.proxy_class("monitoring/proxyclass.yaml", memory="96Mi"))
    kubernetes.apply(workloads.proxy_group("edge", "ingress", 1, proxyClass="containerboot"))

    def in_replica(*argv):
        return kubernetes.kubectl("exec", "--namespace=tailscale", "edge-0", "--", *argv).stdout

    def add_services(numbers):
        kubernetes.apply(*(workloads.load_balancer(f"db-{number}", "edge") for number in numbers))
        kubernetes.apply(*(workloads.https_ingress(f"site-{number}", "edge", "web") for number in numbers))

    def assert_lives(count):
        def advertises_all():
            workloads.hurry_volumes(kubernetes, "edge-0")
            return len(json.loads(in_replica("containerbootctl", "status", "--json"))["advertised"]) == count

        until(advertises_all)
        assert_replica_serves(lab, "edge-0", "db-1", lambda address: tcp_name(client, address))
        assert_replica_serves(lab, "edge-0", "site-1", lambda address: ca.fetch(client, address, f"site-1.{DOMAIN}"))
        assert "opening packets" in in_replica("containerbootctl", "status")
        in_replica("containerbootctl", "doctor")
        (pod,) = workloads.proxies(kubernetes)
        metrics = request(kubernetes.machine, pod["status"]["podIP"], 9002, "/metrics", timeout=10).text
        assert "containerboot_daemon_restarts_total 0.0" in metrics
        assert pod["status"]["containerStatuses"][0]["restartCount"] == 0
        memory = {name: in_replica("cat", f"/sys/fs/cgroup/memory/memory.{name}") for name in MEMORY_FILES}
        print(f"With {count} services, the peak is {int(memory['max_usage_in_bytes']) / 2**20:.0f} MiB")
        assert int(memory["limit_in_bytes"]) == 96 * 2**20 and "oom_kill 0" in memory["oom_control"]
        return pod["metadata"]["uid"]

    add_services(range(8))
    assert_lives(16)
    add_services(range(8, 11))
    kubernetes.kubectl("delete", "service/db-0", "ingress/site-0", "--wait=false")
    first_pod = assert_lives(20)
    kubernetes.kubectl("rollout", "restart", "--namespace=tailscale", "statefulset/edge")
    until(lambda: workloads.proxies(kubernetes)[0]["metadata"]["uid"] != first_pod)
    assert_lives(20)
    assert len(lab.control.named("edge-0")) == 1


def test_a_replica_carries_every_load_within_192_mib(lab, kubernetes):
    visitors = Visitors(lab)
    kubernetes.install_operator()
    kubernetes.apply(*workloads.service_for_a_host("web", visitors.site), workloads.proxy_class(memory="192Mi"))
    kubernetes.apply(workloads.proxy_group("edge", "ingress", 1, proxyClass="containerboot"))
    kubernetes.apply(workloads.https_ingress("site", "edge", "web"))
    kubernetes.apply(*yaml.safe_load_all((EXAMPLES / "flow-control.yaml").read_text()))

    def in_replica(*argv):
        return kubernetes.kubectl("exec", "--namespace=tailscale", "edge-0", "--", *argv).stdout

    def advertises():
        workloads.hurry_volumes(kubernetes, "edge-0")
        return json.loads(in_replica("containerbootctl", "status", "--json"))["advertised"]

    until(advertises)
    address = workloads.service_address(lab, "site")
    lab.control.approve_routes(lab.control.device("edge-0"), services={"svc:site": [address]})
    until(lambda: visitors.client.connect(address, 443, timeout=0.5)).close()
    for load in (*LOADS.values(), *LOADS.values()):
        count = answered(visitors.client, f"https://site.{DOMAIN}", f"{address}:443", load)
        assert count == load["Requests"], kubernetes.kubectl("logs", "-n", "tailscale", "--tail=60", "edge-0").stdout
    status = json.loads(in_replica("containerbootctl", "status", "--json"))
    assert (status["daemon_runtime"], status["receive_buffer_bytes"]) == ("GOMEMLIMIT=168MiB", 768 * 1024)
    assert "oom_kill 0" in in_replica("cat", "/sys/fs/cgroup/memory/memory.oom_control")
    assert workloads.proxies(kubernetes)[0]["status"]["containerStatuses"][0]["restartCount"] == 0


def test_the_watch_example_puts_changes_in_force_before_any_volume_has_them(lab, kubernetes, ca, client):
    lab.node("db")
    kubernetes.install_operator()
    kubernetes.apply(workloads.web_pod(), workloads.service("web"))
    kubernetes.apply(workloads.proxy_class(), *yaml.safe_load_all((EXAMPLES / "watch.yaml").read_text()))
    kubernetes.apply(
        *(workloads.proxy_group(kind, kind, 1, proxyClass="containerboot") for kind in ("ingress", "egress"))
    )

    def in_replica(kind, *argv):
        return kubernetes.kubectl("exec", "--namespace=tailscale", f"{kind}-0", "--", *argv).stdout

    for kind in ("ingress", "egress"):
        until(lambda kind=kind: json.loads(in_replica(kind, "containerbootctl", "status", "--json"))["notices"] == [])
        until(lambda kind=kind: in_replica(kind, "containerbootctl", "health"))

    def is_ahead_of_its_volume(number):
        workloads.publish_ingress(kubernetes, ca, client, f"site-{number}", "ingress")
        return f"site-{number}" not in in_replica("ingress", "sh", "-c", "cat /etc/proxies/* || true")

    assert any(map(is_ahead_of_its_volume, range(3)))  # The kubelet's pass may fall into one attempt.
    workloads.publish_egress(kubernetes, "db", "egress")
    for kind in ("ingress", "egress"):
        log = kubernetes.kubectl("logs", "--namespace=tailscale", f"{kind}-0").stdout
        assert "cannot watch" not in log and "Traceback" not in log


def test_with_only_the_image_changed_edits_are_in_force_before_any_volume_has_them(lab, kubernetes, ca, client):
    lab.control.call("dns", {"CertDomains": [workloads.PLAIN_DOMAIN]})
    kubernetes.install_operator()
    kubernetes.apply(workloads.class_of("ours", registry.OURS), workloads.web_pod(), workloads.service("web"))
    kubernetes.apply(workloads.proxy_group("edge", "ingress", 1, proxyClass="ours"))
    for number in range(4):
        kubernetes.apply(*workloads.service_for_a_host(f"app-{number}", lab.backend(f"app-{number}")))

    def volumes_of(parent):
        pod = workloads.state_of(kubernetes, parent).name
        return kubernetes.kubectl("exec", "-n", "tailscale", pod, "--", "sh", "-c", "cat /etc/t[as]*/*-0/*").stdout

    def are_ahead_of_their_volumes(number):
        workloads.edit_plain_ingress(kubernetes, ca, client, "ours-site", f"app-{number}")
        backend = kubernetes.get("service", f"app-{number}")["spec"]["clusterIP"]
        site_is_ahead = f"//{backend}:" not in volumes_of("ours-site")
        workloads.edit_connector(kubernetes, "ours-router", f"10.8.{number}.0/24")
        return site_is_ahead and f"10.8.{number}.0" not in volumes_of("ours-router")

    assert not are_ahead_of_their_volumes(0)  # A new Pod's volumes are current.
    assert any(map(are_ahead_of_their_volumes, range(1, 4)))  # The kubelet's pass may fall into one attempt.

    until(lambda: lab.control.named("edge-0"))
    workloads.publish_ingress(kubernetes, ca, client, "wiki", "edge")
    kubernetes.kubectl("delete", "ingress", "wiki")
    workloads.publish_ingress(kubernetes, ca, client, "wiki", "edge")
    assert ca.orders[f"wiki.{DOMAIN}"] == 2
    assert "3 of 3 well" in kubernetes.shell("containerbootctl fleet -n tailscale").stdout


def with_login_server(lab, example):
    documents = list(yaml.safe_load_all((EXAMPLES / example).read_text()))
    spec = documents[-1]["spec"]
    (sidecar,) = spec.get("template", {"spec": spec})["spec"]["initContainers"]
    sidecar["env"].append({"name": "TS_EXTRA_ARGS", "value": f"--login-server={lab.control.url}"})
    return documents


def test_the_sidecar_is_admitted_as_restricted_warns_of_nothing_and_stays_one_device(lab, kubernetes, client):
    kubectl = kubernetes.kubectl
    kubectl(
        "label", "namespace", "default", *(f"pod-security.kubernetes.io/{x}=restricted" for x in ("enforce", "warn"))
    )
    kubectl("create", "secret", "generic", "app-tailscale", f"--from-literal=authkey={AUTH_KEY}")
    for _ in range(2):
        assert kubernetes.apply(*with_login_server(lab, "sidecar.yaml")).stderr == ""
        kubectl("wait", "--for=condition=Ready", "pod/app", "--timeout=100s")
        until(lambda: tcp_name(client, lab.control.device("app").ipv4) == "app", 30)
        assert "app" in kubectl("exec", "app", "-c", "tailscale", "--", "tailscale", "status").stdout
        assert (
            kubectl("exec", "app", "-c", "app", "--", "sh", "-c", "find /run /var/run -name token || true").stdout == ""
        )
        log = kubectl("logs", "app", "-c", "tailscale").stdout
        assert "Startup complete" in log
        assert re.findall(r"(?m)^boot: .* (?:warning|notice|error): .*", log) == []
        assert "authkey" not in kubernetes.get("secret", "app-tailscale")["data"]
        kubectl("delete", "pod", "app")
    assert len(lab.control.named("app")) == 1


def test_a_job_starts_once_its_sidecar_is_healthy_and_ends_with_it(lab, kubernetes):
    lab.node("db")
    kubernetes.kubectl("create", "secret", "generic", "job-tailscale", f"--from-literal=authkey={AUTH_KEY}")
    kubernetes.apply(*with_login_server(lab, "job.yaml"))
    kubernetes.kubectl("wait", "--for=condition=Complete", "job/job", "--timeout=100s")
    (pod,) = kubernetes.get("pods")["items"]
    statuses = (*pod["status"]["initContainerStatuses"], *pod["status"]["containerStatuses"])
    assert [(each["restartCount"], each["state"]["terminated"]["exitCode"]) for each in statuses] == [(0, 0)] * 2
    assert kubernetes.kubectl("logs", "job/job", "-c", "job").stdout.count("db") == 1
    assert "Logged out" in kubernetes.kubectl("logs", "job/job", "-c", "tailscale").stdout
