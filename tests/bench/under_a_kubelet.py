"""Groups of one replica under a real kubelet and operator, on our image and on Tailscale's."""

import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from tests.engines import registry, workloads
from tests.engines.kubelet import Kubernetes, lab_for_a_node, until
from tests.lab.traffic import tcp_name
from tests.support.waiting import eventually

IMAGES = {"ours": registry.OURS, "go": registry.OTHERS["tailscale"]}
CPU_LIMIT = "50m"


def under_a_kubelet(rounds):
    """{measure: {who: [samples]}}. Each group, its class and its Services are named for whose image it runs."""
    samples = defaultdict(lambda: defaultdict(list))
    with lab_for_a_node() as lab:
        kubernetes, client = Kubernetes(lab), lab.node()
        kubernetes.install_operator()
        kubernetes.apply(workloads.web_pod())
        for who, image in IMAGES.items():
            group = workloads.proxy_group(who, "ingress", 1, proxyClass=who)
            kubernetes.apply(workloads.class_of(who, image, cpu=CPU_LIMIT), group)
        for who in IMAGES:
            until(lambda who=who: "Startup complete" in log_of(kubernetes, who))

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
            until(lambda who=who: "Startup complete" in log_of(kubernetes, who))
    return samples


def log_of(kubernetes, who):
    return kubernetes.kubectl("logs", "--namespace=tailscale", f"{who}-0").stdout
