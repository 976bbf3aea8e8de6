"""Groups of one replica under a real kubelet and operator, on our image and on Tailscale's."""

import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from tests.engines import registry, workloads
from tests.engines.kubelet import Kubernetes, lab_for_a_node, until
from tests.lab.acme import CertificateAuthority
from tests.lab.traffic import tcp_name
from tests.support.waiting import eventually

IMAGES = {"ours": registry.OURS, "go": registry.OTHERS["tailscale"]}
CPU_LIMIT = "50m"
SETTLE_SECONDS = 10


def under_a_kubelet(rounds):
    """{measure: {who: [samples]}}. Each group, its class and its Services are named for whose image it runs."""
    samples = defaultdict(lambda: defaultdict(list))
    with lab_for_a_node() as lab:
        kubernetes, client = Kubernetes(lab), lab.node()
        kubernetes.install_operator()
        kubernetes.apply(workloads.web_pod())
        for who, image in IMAGES.items():
            document = workloads.proxy_class(cpu=CPU_LIMIT)
            document["metadata"]["name"] = who
            for container in document["spec"]["statefulSet"]["pod"].values():
                container["image"] = image
            kubernetes.apply(document, workloads.proxy_group(who, "ingress", 1, proxyClass=who))
        for who in IMAGES:
            until(lambda who=who: "Startup complete" in _log(kubernetes, who))

        def publish(who):
            started = time.perf_counter()
            kubernetes.apply(workloads.load_balancer(who, who))
            address = workloads.service_address(lab, who)
            lab.control.approve_routes(lab.control.device(f"{who}-0"), services={f"svc:{who}": [address]})
            until(lambda: tcp_name(client, address) == "web")
            samples["new_service"][who].append(time.perf_counter() - started)
            until(lambda: kubernetes.get("service", who)["status"]["loadBalancer"]["ingress"])
            return address

        with ThreadPoolExecutor() as pool:  # They only wait.
            addresses = dict(zip(IMAGES, pool.map(publish, IMAGES), strict=True))
        for who in list(IMAGES) * rounds:
            started = time.perf_counter()
            kubernetes.kubectl("delete", "--namespace=tailscale", "pod", f"{who}-0")
            samples["slow_stop"][who].append(time.perf_counter() - started)
            eventually(lambda who=who: tcp_name(client, addresses[who]) == "web", 300, 0.2)
            samples["slow_gap"][who].append(time.perf_counter() - started)
            until(lambda who=who: "Startup complete" in _log(kubernetes, who))
    return samples


def with_the_watch(rounds):
    """The same, where ours has CONTAINERBOOT_WATCH. Go waits minutes for each change, so it gets one round."""
    with lab_for_a_node() as lab:
        ca = lab.own(CertificateAuthority(lab))
        kubernetes = Kubernetes(lab, ca)
        kubernetes.install_operator()
        kubernetes.apply(workloads.web_pod(), workloads.service("web"))
        return _new_services(kubernetes, ca, lab.node(), rounds)


def _new_services(kubernetes, ca, client, rounds):
    groups = {who: {kind: f"{who}-{kind}" for kind in ("ingress", "egress")} for who in IMAGES}
    kubernetes.apply(*workloads.watching_class("watching", groups["ours"]))
    for who, spec in (("ours", {"proxyClass": "watching"}), ("go", {})):
        kubernetes.apply(*(workloads.proxy_group(name, kind, 1, **spec) for kind, name in groups[who].items()))
    names = {"ours": [f"ours-{number}" for number in range(rounds)], "go": ["go-0"]}
    for name in (*names["ours"], *names["go"]):
        kubernetes.lab.node(f"db-{name}")
    for group in (name for each in groups.values() for name in each.values()):
        until(lambda group=group: "Startup complete" in _log(kubernetes, group))
    time.sleep(SETTLE_SECONDS)

    def ingresses(who):
        return [workloads.publish_ingress(kubernetes, ca, client, f"site-{x}", f"{who}-ingress") for x in names[who]]

    def egresses(who):
        return [workloads.publish_egress(kubernetes, f"db-{name}", f"{who}-egress") for name in names[who]]

    ours = {"new_ingress": ingresses("ours"), "new_egress": egresses("ours")}
    with ThreadPoolExecutor() as pool:
        waiting = {"new_ingress": pool.submit(ingresses, "go"), "new_egress": pool.submit(egresses, "go")}
    return {measure: {"ours": ours[measure], "go": go.result()} for measure, go in waiting.items()}


def _log(kubernetes, who):
    return kubernetes.kubectl("logs", "--namespace=tailscale", f"{who}-0").stdout
