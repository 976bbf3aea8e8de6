"""Each scenario runs one entrypoint in a fresh lab and returns {measure: [samples]}."""

import json
import queue
import time
from collections import defaultdict
from contextlib import closing, contextmanager
from typing import NamedTuple

from tests.bench.usage import await_rest, cpu_seconds, memory_mib
from tests.lab.acme import CertificateAuthority
from tests.lab.container import OURS
from tests.lab.operator import OUR_IMAGE, Operator, gap_of_a_roll, own_lab, publish_https_ingress
from tests.lab.tailnet import DOMAIN, map_only_peer
from tests.lab.traffic import Repeating, ask, assert_reaches, tcp_name, udp_flow
from tests.lab.workloads import UPSTREAM_IMAGE
from tests.support.churn import Churn
from tests.support.configs import ingress_entry, many_egress, many_ingress, site
from tests.support.fleet import add_proxy, fleet
from tests.support.waiting import eventually

SETTLE_SECONDS = 1  # Start-up's tail is not part of what follows it.
CONVERGE_SECONDS = 300
IDLE_SECONDS = 600
SERVICE = "100.100.9.9"


class Setup(NamedTuple):
    ours: bool
    version: str
    firewall: str

    def start(self, pod, **options):
        pod.env["TS_DEBUG_FIREWALL_MODE"] = self.firewall
        return pod.run(OURS if self.ours else pod.upstream, **options)


@contextmanager
def _status_timer(pod, file, key):
    """Gives a function that swaps the file in, and times until the Secret holds a status that `matches`."""
    versions = queue.Queue()

    def timed(services, matches):
        swap = pod.proxies.stage({file: services})
        started = time.perf_counter()
        swap()
        while True:
            arrived, status = versions.get(timeout=CONVERGE_SECONDS)
            if arrived > started and status and matches(json.loads(status)):
                return arrived - started

    with pod.secret.watch(lambda fields: versions.put((time.perf_counter(), fields.get(key)))):
        yield timed


def _forward_count(pod):
    return (pod.sh("iptables-legacy-save") + pod.sh("nft list ruleset")).lower().replace(" dnat ", "\0").count("\0")


def _health_probe(container):
    def probe():
        started = time.perf_counter()
        assert container.get("/healthz").status == 200
        return time.perf_counter() - started

    return probe


def ingress(lab, setup, count=1000, *, probe=False):
    pod = lab.ingress_replica(version=setup.version)
    container = setup.start(pod).await_started()
    time.sleep(SETTLE_SECONDS)
    services, changes = many_ingress(count), []
    with (
        Repeating(_health_probe(container), most=10_000 * probe) as probes,
        _status_timer(pod, "ingress-config.json", "ingress-config.json") as timed,
    ):
        install = timed(services, lambda status: status.get("configs") == services)
        assert _forward_count(pod) >= count
        for number in range(1, 6):
            time.sleep(SETTLE_SECONDS)
            services["svc:service-00000"] = ingress_entry(("100.100.0.1", f"10.43.200.{number}"))
            changes.append(timed(services, lambda status: status.get("configs") == services))
    assert not probes.errors
    if probe:
        await_rest(container)
    return {"ingress": [install], "change": changes, "memory": [memory_mib(container)], "healthz": probes.results}


def egress(lab, setup, count=1000):
    pod = lab.egress_replica(version=setup.version)
    setup.start(pod).await_started()
    time.sleep(SETTLE_SECONDS)
    with _status_timer(pod, "egress-services", "egress-services") as timed:
        install = timed(many_egress(count), lambda status: len(status.get("services") or ()) == count)
    assert _forward_count(pod) >= count
    return {"egress": [install]}


def peers(lab, setup, count=2000, *, probe=False, in_kubernetes=False):
    def peer(number, name, at):
        return map_only_peer(number, name, [f"100.80.{at // 250}.{at % 250 + 1}", f"fd7a:115c:a1e0::8:{at + 1:x}"])

    make = lab.proxy if in_kubernetes else lab.sidecar
    pod = make("proxy", setup.version, TS_USERSPACE="false", TS_TAILNET_TARGET_FQDN=f"db.{DOMAIN}")
    lab.node("first").daemon.kill()  # The control server wants one real node before any other.
    lab.control.call("peers", [peer(number, f"peer-{number}" if number else "db", number) for number in range(count)])
    container = setup.start(pod).await_started(CONVERGE_SECONDS)
    time.sleep(3 * SETTLE_SECONDS)
    before = cpu_seconds(container)
    with Repeating(_health_probe(container), most=10_000 * probe) as probes:
        for change in range(10):
            moved = peer(0, "db", 20_000 + change)
            lab.control.call("peers", [moved])
            address = moved["Addresses"][0].partition("/")[0]
            eventually(lambda address=address: address in pod.sh("iptables-legacy-save; nft list ruleset"), 120, 0.1)
        time.sleep(SETTLE_SECONDS)
    assert not probes.errors
    cpu, suffix = cpu_seconds(container) - before, "_pod" * in_kubernetes
    await_rest(container)
    return {f"peers_cpu{suffix}": [cpu], f"peers_memory{suffix}": [memory_mib(container)], "healthz": probes.results}


def _restarts(setup, pod, name, times):
    samples = defaultdict(list)
    assert setup.start(pod).await_started().stop() == 0
    if name == "pod":
        pod.configure(AuthKey=None)  # As the operator does once the device exists.
    for number in range(times):
        container = setup.start(pod, hold=True)
        started = time.perf_counter()
        container.release()
        eventually(lambda container=container: container.get("/healthz").status == 200, interval=0.005)
        samples[f"{name}_restart"].append(time.perf_counter() - started)
        time.sleep(SETTLE_SECONDS)
        if number < times - 1:
            assert container.stop() == 0
    await_rest(container)
    samples[f"{name}_memory"].append(memory_mib(container))
    started = time.perf_counter()
    container.signal()
    assert container.process.wait() == 0
    return samples | {f"{name}_stop": [time.perf_counter() - started]}


def sidecar(lab, setup, times=8):
    return _restarts(setup, lab.sidecar(version=setup.version), "sidecar", times)


def operator_pod(lab, setup, times=8):
    return _restarts(setup, lab.proxy(version=setup.version, TS_DEST_IP="10.43.0.30"), "pod", times)


def in_use(lab, setup):
    """A replica at rest whose backend changes under a running UDP flow, and whose metrics are then scraped."""
    first, second, client = lab.backend("first"), lab.backend("second"), lab.node()
    pod = lab.ingress_replica(version=setup.version, TS_ENABLE_METRICS="true")
    pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry((SERVICE, first.ipv4))})
    container = setup.start(pod).await_started()
    lab.control.approve_routes(pod.device, services={"svc:db": [SERVICE]})
    assert_reaches(client, SERVICE, first)
    await_rest(container)
    time.sleep(SETTLE_SECONDS)
    changed = {"svc:db": ingress_entry((SERVICE, second.ipv4))}
    with (
        udp_flow(client, SERVICE) as flow,
        _status_timer(pod, "ingress-config.json", "ingress-config.json") as timed,
        Repeating(lambda: (tcp_name(client, SERVICE), time.perf_counter()), 0.002) as requests,
    ):
        eventually(lambda: ask(flow) == "first")
        started = time.perf_counter()
        to_secret = timed(changed, lambda status: status.get("configs") == changed)
        to_kernel = eventually(lambda: next((at for name, at in requests.results if name == "second"), 0)) - started
        if setup.ours:  # Tailscale's leaves the flow on the old backend.
            eventually(lambda: ask(flow) == "second")
    assert container.get("/metrics").status == 200
    peak = memory_mib(container)  # Every helper is still there.
    await_rest(container)
    return {
        "used_memory": [memory_mib(container)],
        "peak_memory": [peak],
        "rested_kernel": [to_kernel],
        "rested_secret": [to_secret],
    }


def churn(lab, setup):
    """The slowest /healthz, and the swaps a second."""
    pod = lab.ingress_replica(version=setup.version)
    file, container = Churn(pod), setup.start(pod).await_started()
    with file.swapping() as swaps, Repeating(_health_probe(container)) as probes:
        time.sleep(10)
    assert not probes.errors
    return {"slowest_healthz_seconds": max(probes.results), "swaps_a_second": len(swaps.results) / 10}


def roll(setup, replicas):
    """Under the real operator: the longest time with no replica advertising, while all are restarted."""
    with own_lab() as lab, closing((operator := Operator(lab, setup.version)).workloads):
        operator.proxy_class(OUR_IMAGE if setup.ours else UPSTREAM_IMAGE, lab.own(CertificateAuthority(lab)).env)
        operator.proxy_group("ingress", replicas)
        publish_https_ingress(operator, "wiki")
        for replica in list(operator.workloads.replicas.values()):
            await_rest(replica.container)
        return gap_of_a_roll(operator, "svc:wiki")


def fleet_of_500(lab, setup):
    for number in range(500):
        add_proxy(lab.namespace, f"site-{number}")

    def timed():
        started = time.perf_counter()
        assert "500 of 500 well" in fleet(lab.namespace).stdout
        return time.perf_counter() - started

    return [timed() for _ in range(5)]


def idle(lab, setup):
    """Twenty Services by rules in both families, and twenty more by serve config."""
    pod = lab.ingress_replica(version=setup.version)
    sites = {f"svc:web-{number}": site("10.43.0.30", f"web-{number}.{DOMAIN}") for number in range(20)}
    pod.proxies.set(
        {"ingress-config.json": many_ingress(20, dual_stack=True), "serve-config.json": {"Services": sites}}
    )
    container = setup.start(pod).await_started()
    time.sleep(SETTLE_SECONDS)
    await_rest(container)
    before = cpu_seconds(container)
    time.sleep(IDLE_SECONDS)
    return {"idle": [100 * (cpu_seconds(container) - before) / IDLE_SECONDS]}
