"""What a person asks of the real operator, and the requests that show that it works."""

import json
import time

import yaml

from tests.engines import registry
from tests.engines.kubelet import until
from tests.lab import parts, traffic
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import PORT
from tests.lab.world import BRIDGE4

EXAMPLES = parts.CHECKOUT / "examples"


def resource(version, kind, name, spec, **metadata):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}


def web_pod():
    """It answers "web"."""
    containers = [{"name": "web", "image": registry.OTHERS["web"]}]
    return resource("v1", "Pod", "web", {"containers": containers}, labels={"app": "web"})


def service(name, annotations=None, **spec):
    spec = {"selector": {"app": "web"}, "ports": [{"name": "web", "port": PORT}], **spec}
    return resource("v1", "Service", name, spec, annotations=annotations or {})


def load_balancer(name, group=None):
    annotations = {"tailscale.com/hostname": name} | ({"tailscale.com/proxy-group": group} if group else {})
    return service(name, annotations, type="LoadBalancer", loadBalancerClass="tailscale")


def egress_service(name, group):
    annotations = {"tailscale.com/tailnet-fqdn": f"{name}.{DOMAIN}", "tailscale.com/proxy-group": group}
    return service(name, annotations, type="ExternalName", externalName="unused", selector={})


def https_ingress(name, group, backend):
    spec = {"ingressClassName": "tailscale", "tls": [{"hosts": [name]}]}
    spec["defaultBackend"] = {"service": {"name": backend, "port": {"number": PORT}}}
    return resource("networking.k8s.io/v1", "Ingress", name, spec, annotations={"tailscale.com/proxy-group": group})


def proxy_group(name, kind, replicas, **spec):
    return resource("tailscale.com/v1alpha1", "ProxyGroup", name, {"type": kind, "replicas": replicas, **spec})


def proxy_class(example="proxyclass.yaml", **limits):
    document = yaml.safe_load((EXAMPLES / example).read_text())
    document["spec"]["statefulSet"]["pod"]["tailscaleContainer"]["resources"] = {"limits": limits}
    return document


def service_address(lab, name):
    """What the control server gave the Service that the operator made."""

    def stored():
        reply = traffic.request(lab.world, BRIDGE4, lab.control.port, f"/api/v2/tailnet/-/vip-services/svc:{name}")
        return json.loads(reply.body)["addrs"][0]

    return until(stored)


def assert_replica_serves(lab, replica, name, fetch):
    """With the Service's traffic sent to this replica alone. `fetch` is given the Service's address."""
    device, address = until(lambda: lab.control.device(replica)), service_address(lab, name)
    lab.control.approve_routes(device, services={f"svc:{name}": [address]})
    until(lambda: fetch(address) == "web")
    lab.control.approve_routes(device)


def proxies(kubernetes):
    return kubernetes.get("pods", "--namespace=tailscale", "--selector=tailscale.com/managed")["items"]


def hurry_volumes(kubernetes, pod):
    """A kubelet updates a Pod's volumes whenever the Pod changes, and otherwise about once a minute."""
    kubernetes.kubectl("annotate", "--namespace=tailscale", "--overwrite", "pod", pod, f"lab/now={time.time()}")
