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
from tests.lab.tailnet import AUTH_KEY, DOMAIN
from tests.lab.traffic import PORT, tcp_name

pytestmark = [pytest.mark.engine, pytest.mark.timeout(1500)]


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
    (home / "proxyclass.yaml").write_text(yaml.safe_dump(workloads.proxy_class(memory="160Mi", cpu="500m")))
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
    ours = json.loads(run("containerbootctl fleet -n tailscale --json"))["proxies"]
    assert {(each["version"], each["tailscale_version"]) for each in ours} == {(__version__, parts.NEW)}
    assert_traffic_flows()
    for each in ours:
        kubernetes.kubectl("exec", "--namespace=tailscale", each["name"], "--", "containerbootctl", "doctor")

    assert "6 of 6 well" in run(go_back)
    assert set(images()) == {digest}
    assert_traffic_flows()
    assert {each.id: each.fqdn for each in lab.control.devices()} == devices
    assert ca.orders == orders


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
