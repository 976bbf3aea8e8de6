"""The real operator in a cluster of its own, and what a person would ask of it."""

import time
from contextlib import closing, contextmanager, suppress
from itertools import pairwise

import yaml

from tests.lab import parts
from tests.lab.cluster import Cluster, Namespace, Secret
from tests.lab.lab import Lab
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import PORT, Backend, Repeating
from tests.lab.workloads import StatefulSets, create, start_operator
from tests.lab.world import World
from tests.support.waiting import eventually

PROXY_CLASS = (parts.CHECKOUT / "examples/proxyclass.yaml").read_text()
OUR_IMAGE = yaml.safe_load(PROXY_CLASS)["spec"]["statefulSet"]["pod"]["tailscaleContainer"]["image"]
OUR_CLASS = {"tailscale.com/proxy-class": "containerboot"}


def until(condition):
    return eventually(condition, 120, 0.3)


@contextmanager
def own_lab():
    """The operator takes the whole of a cluster."""
    parts.system_tools()
    with closing(World()) as world, closing(Cluster(world)) as cluster, closing(Lab(world, lambda: cluster)) as lab:
        yield lab


class Operator:
    def __init__(self, lab, version):
        self.lab, self.cluster, self.version = lab, lab.namespace.cluster, version
        documents = list(filter(None, yaml.safe_load_all(parts.operator_manifest(version).read_text())))
        for document in documents:
            create(self.cluster, document, "tailscale")
        self.namespace = Namespace(self.cluster, "tailscale")
        self.container = start_operator(lab, self.namespace, documents, version).container
        self.container.await_log("Startup complete", 120)
        self.workloads = StatefulSets(lab, self.namespace, version)

    def create(self, version, kind, name, spec, **metadata):
        document = {"apiVersion": version, "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}
        return create(self.cluster, document, self.lab.namespace.name)

    def proxy_class(self, image=OUR_IMAGE, env=None):
        document = yaml.safe_load(PROXY_CLASS.replace(OUR_IMAGE, image))
        variables = [{"name": name, "value": value} for name, value in (env or {}).items()]
        document["spec"]["statefulSet"]["pod"]["tailscaleContainer"]["env"] = variables
        path = create(self.cluster, document, "")
        until(lambda: self.holds(path, "ProxyClassReady"))
        return path

    def proxy_group(self, kind, replicas=2):
        spec = {"type": kind, "replicas": replicas, "proxyClass": "containerboot"}
        path = self.create("tailscale.com/v1alpha1", "ProxyGroup", kind, spec)
        until(lambda: self.holds(path, "ProxyGroupAvailable") and self.holds(path, "ProxyGroupReady"))
        return path

    def service(self, name, labels=None, **spec):
        """A Service whose ClusterIP answers, on the bridge."""
        path = self.create("v1", "Service", name, {"ports": [{"port": PORT}], **spec}, labels=labels)
        address = self.cluster.get(path)["spec"]["clusterIP"]
        self.lab.world.sh(f"ip addr add {address} dev bridge")
        return path, self.lab.own(Backend(self.lab.world, name, [address]))

    def holds(self, path, condition):
        conditions = self.cluster.get(path)["status"]["conditions"]
        return any((each["type"], each["status"]) == (condition, "True") for each in conditions)

    def published(self, path):
        return self.cluster.get(path)["status"]["loadBalancer"]["ingress"]

    def assert_all_run_ours(self):
        for replica in self.workloads.replicas.values():
            assert {replica.image, *replica.init_images} == {OUR_IMAGE}
            assert "containerboot " in replica.container.own_lines[0]
            assert replica.container.localapi("status")["Version"] == self.version
        assert set(self.workloads.exit_codes) <= {0}


def publish_https_ingress(operator, name):
    """Create it, and return its domain once the operator has published that."""
    operator.service(name)
    spec = {
        "ingressClassName": "tailscale",
        "tls": [{"hosts": [name]}],
        "defaultBackend": {"service": {"name": name, "port": {"number": PORT}}},
    }
    path = operator.create(
        "networking.k8s.io/v1", "Ingress", name, spec, annotations={"tailscale.com/proxy-group": "ingress"}
    )
    domain = f"{name}.{DOMAIN}"
    assert until(lambda: operator.published(path))[0]["hostname"] == domain
    assert "BEGIN CERTIFICATE" in Secret(operator.namespace, domain)["tls.crt"]
    return domain


def _advertises(replica, service):
    with suppress(OSError, AssertionError):
        container = replica.container
        return container.localapi("status?peers=false")["BackendState"] == "Running" and service in container.advertised
    return False


def gap_of_a_roll(operator, service):
    """Restart every replica, and give the longest time in which none ran and advertised the Service. 0 if none."""
    replicas = operator.workloads.replicas

    def all_advertise():
        return all(_advertises(each, service) for each in list(replicas.values()))

    def look():
        # Twice round, so that a handover between two questions is not taken for a gap.
        return time.monotonic(), any(_advertises(replicas[name], service) for name in [*replicas, *replicas])

    until(all_advertise)
    with Repeating(look) as looks:
        until(lambda: looks.results)
        until(operator.workloads.restart())
        until(all_advertise)
        until(lambda: looks.results[-1][1])
    covered = [(number, at) for number, (at, is_covered) in enumerate(looks.results) if is_covered]
    return max((end - start for (first, start), (last, end) in pairwise(covered) if last > first + 1), default=0)
