"""Each scenario runs one entrypoint in a fresh lab and returns {measure: [samples]}."""

import json
import queue
import shutil
import time
from collections import defaultdict
from contextlib import closing, contextmanager
from functools import cache
from typing import NamedTuple

from tests.bench.usage import cpu_seconds, memory_mib
from tests.lab import image, parts
from tests.lab.acme import CertificateAuthority
from tests.lab.cluster import Secret
from tests.lab.group import ManySites, Sources
from tests.lab.operator import OUR_IMAGE, Operator, gap_of_a_roll, own_lab, publish_https_ingress
from tests.lab.pod import ALL_VERBS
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
REST_SECONDS = 16
SERVICE = "100.100.9.9"


@cache
def image_files():
    """With Tailscale's entrypoint of each version beside ours."""
    files = image.files()
    for version in parts.VERSIONS:
        shutil.copy(parts.tailscale(version) / "containerboot", files / f"usr/local/bin/go-{version}")
    return files


class Setup(NamedTuple):
    ours: bool
    version: str
    firewall: str

    def start(self, pod, *wrap, files=None, **options):
        """On the image's files, so with its Python, its C library, its firewall tools and its tailscaled."""
        files = files or image_files()
        other_daemon = "" if self.version == parts.NEW else f"{parts.tailscale(self.version)}:"
        pod.env |= {
            "TS_DEBUG_FIREWALL_MODE": self.firewall,
            "PATH": f"{other_daemon}/usr/local/bin:{parts.SYSTEM_PATH}",
        }
        mounts = "; ".join(f"mount --bind {files}{path} {path}" for path in ("/etc/ld.so.cache", "/opt", "/usr"))
        return pod.run(
            *wrap, f"/usr/local/bin/{'containerboot' if self.ours else f'go-{self.version}'}", prepare=mounts, **options
        )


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
    return {f"peers_cpu{suffix}": [cpu], f"peers_memory{suffix}": [memory_mib(container)], "healthz": probes.results}


def _restarts(setup, pod, name, times):
    samples = defaultdict(list)
    assert setup.start(pod).await_started().stop() == 0
    if name == "pod":
        pod.configure(AuthKey=None)  # As the operator does once the device exists.
        pod.store_config()
    for number in range(times):
        container = setup.start(pod, hold=True)
        started = time.perf_counter()
        container.release()
        eventually(lambda container=container: container.get("/healthz").status == 200, interval=0.005)
        samples[f"{name}_restart"].append(time.perf_counter() - started)
        time.sleep(SETTLE_SECONDS)
        if number == times - 1:
            samples[f"{name}_memory"].append(memory_mib(container))
        started = time.perf_counter()
        container.signal()
        assert container.process.wait() == 0
        samples[f"{name}_stop"].append(time.perf_counter() - started)
    return samples


def sidecar(lab, setup, times=8):
    return _restarts(setup, lab.sidecar(version=setup.version), "sidecar", times)


def operator_pod(lab, setup, times=8):
    env = {"TS_INTERNAL_APP": "k8s-operator-ingress-proxy", "TS_DEST_IP": "10.43.0.30"}
    pod = lab.proxy(version=setup.version, cluster={"verbs": (*ALL_VERBS, "watch")}, **env)
    return _restarts(setup, pod, "pod", times)


class InUse:
    """An ingress replica with 20 services, of which a client uses one. Its backend is one of two."""

    def __init__(self, lab, setup):
        self.backends, self.client, self._lab = [lab.backend("first"), lab.backend("second")], lab.node(), lab
        self.pod = lab.ingress_replica(version=setup.version, TS_ENABLE_METRICS="true")
        self.pod.proxies.put("ingress-config.json", self.services(self.backends[0]))

    def services(self, backend):
        return many_ingress(19) | {"svc:db": ingress_entry((SERVICE, backend.ipv4))}

    def await_traffic(self):
        self._lab.control.approve_routes(self.pod.device, services={"svc:db": [SERVICE]})
        assert_reaches(self.client, SERVICE, self.backends[0])

    @contextmanager
    def changing(self, setup):
        """Gives the services with the other backend, while a UDP flow runs that must move to it."""
        with udp_flow(self.client, SERVICE) as flow:
            eventually(lambda: ask(flow) == self.backends[0].name)
            self.backends.reverse()
            yield self.services(self.backends[0])
            if setup.ours:  # Tailscale's leaves the flow on the old backend.
                eventually(lambda: ask(flow) == self.backends[0].name)


def after_a_rest(lab, setup, times=3):
    replica, samples = InUse(lab, setup), defaultdict(list)
    setup.start(replica.pod).await_started()
    replica.await_traffic()
    for _ in range(times):
        time.sleep(REST_SECONDS)
        with (
            replica.changing(setup) as changed,
            _status_timer(replica.pod, "ingress-config.json", "ingress-config.json") as timed,
            Repeating(lambda: (tcp_name(replica.client, SERVICE), time.perf_counter()), 0.002) as requests,
        ):
            started, new = time.perf_counter(), replica.backends[0].name
            samples["rested_secret"].append(timed(changed, lambda status, to=changed: status.get("configs") == to))
            arrived = eventually(lambda new=new: next((at for name, at in requests.results if name == new), 0))
            samples["rested_kernel"].append(arrived - started)
    return samples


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
        return gap_of_a_roll(operator, "svc:wiki")


def status_write(setup, ingresses=20, writes=10):
    """What the real operator does for one write of our summary to the Secret of a group with many Ingresses."""
    with own_lab() as lab, closing((operator := Operator(lab, setup.version)).workloads):
        operator.proxy_class(env=lab.own(CertificateAuthority(lab)).env)
        operator.proxy_group("ingress", 1)
        for number in range(ingresses):
            publish_https_ingress(operator, f"site-{number}")
        process, secret = operator.container.init, Secret(operator.namespace, "ingress-0")

        def work():
            time.sleep(5 * SETTLE_SECONDS)
            return sum(process.cpu_times()[:2]), len(lab.control.call("api-calls"))

        before = work()
        for number in range(writes):
            secret.patch({"containerboot_status": json.dumps({"version": str(number)})})
            after = work()
        seconds, calls = ((end - start) / writes for start, end in zip(before, after, strict=True))
        return {"ingresses": ingresses, "cpu_seconds": seconds, "admin_api_calls": calls}


def fleet_of_500(lab, setup):
    for number in range(500):
        add_proxy(lab.namespace, f"site-{number}")

    def timed():
        started = time.perf_counter()
        assert "500 of 500 well" in fleet(lab.namespace).stdout
        return time.perf_counter() - started

    return [timed() for _ in range(5)]


def with_failover(lab, setup, pod):
    """Give `pod` 20 served Services, each on a port of its own, and start a sibling."""
    sites = ManySites(lab, 20)
    sites.give_to(pod)
    setup.start(sites.give_to(lab.ingress_replica("ingress-1", setup.version))).await_started()


def idle_with_failover(lab, setup):
    pod = lab.ingress_replica(version=setup.version)
    pod.proxies.put("ingress-config.json", many_ingress(20, dual_stack=True))
    with_failover(lab, setup, pod)
    Sources(pod)
    return _idle_percent(setup.start(pod).await_started())


def idle_polling(lab, setup):
    """With the Role of operator v1.106."""
    pod = lab.plain_ingress(site("10.43.0.30"), setup.version, verbs=("get", "patch", "update"))
    return _idle_percent(setup.start(pod).await_started())


def idle(lab, setup):
    """Twenty Services by rules in both families, and twenty more by serve config."""
    pod = lab.ingress_replica(version=setup.version)
    sites = {f"svc:web-{number}": site("10.43.0.30", f"web-{number}.{DOMAIN}") for number in range(20)}
    pod.proxies.set(
        {"ingress-config.json": many_ingress(20, dual_stack=True), "serve-config.json": {"Services": sites}}
    )
    Sources(pod, may_watch=False)
    return _idle_percent(setup.start(pod).await_started())


def _idle_percent(container):
    time.sleep(SETTLE_SECONDS + REST_SECONDS)
    before = cpu_seconds(container)
    time.sleep(IDLE_SECONDS)
    return [100 * (cpu_seconds(container) - before) / IDLE_SECONDS]
