"""What a person asks of the real operator, and the requests that show that it works."""

import json
import threading
import time

import yaml

from tests.engines import registry
from tests.engines.kubelet import until
from tests.lab import parts, traffic
from tests.lab.cluster import Namespace, Secret
from tests.lab.group import stored_profile, stored_services
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import PORT
from tests.lab.world import BRIDGE4
from tests.support.waiting import eventually

EXAMPLES = parts.CHECKOUT / "examples"
PLAIN_DOMAIN = f"plain.{DOMAIN}"  # The lab gives all nodes one list of names, and a plain Ingress takes the first.
_APPROVING = threading.Lock()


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
    annotations = {"tailscale.com/proxy-group": group} if group else {}
    return resource("networking.k8s.io/v1", "Ingress", name, spec, annotations=annotations)


def proxy_group(name, kind, replicas, **spec):
    return resource("tailscale.com/v1alpha1", "ProxyGroup", name, {"type": kind, "replicas": replicas, **spec})


def proxy_class(example="proxyclass.yaml", **limits):
    document = yaml.safe_load((EXAMPLES / example).read_text())
    document["spec"]["statefulSet"]["pod"]["tailscaleContainer"]["resources"] = {"limits": limits}
    return document


def class_of(name, image, env=None, **limits):
    document = proxy_class(**limits)
    document["metadata"]["name"] = name
    pod = document["spec"]["statefulSet"]["pod"]
    for container in pod.values():
        container["image"] = image
    pod["tailscaleContainer"]["env"] = [{"name": key, "value": value} for key, value in (env or {}).items()]
    return document


def service_for_a_host(name, host, port=PORT):
    """A Service whose one endpoint is a host of the lab."""
    endpoints = {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
        "addressType": "IPv4",
        "ports": [{"name": "web", "port": port}],
        "endpoints": [{"addresses": [host.ipv4]}],
    }
    return service(name, selector=None), endpoints


def state_of(kubernetes, parent):
    """The state Secret of the one proxy that the operator has made for an Ingress, a Service or a Connector."""
    selector = f"--selector=tailscale.com/parent-resource={parent}"
    (found,) = until(lambda: kubernetes.get("secrets", "--namespace=tailscale", selector)["items"])
    return Secret(Namespace(kubernetes.cluster, "tailscale"), found["metadata"]["name"])


def edit_plain_ingress(kubernetes, ca, client, name, backend):
    """Return the seconds from `kubectl apply` until that backend answers. The first call makes the Ingress."""
    document, started = https_ingress(name, None, backend), time.perf_counter()
    document["metadata"]["labels"] = {"tailscale.com/proxy-class": name.partition("-")[0]}
    kubernetes.apply(document)
    address = until(lambda: kubernetes.lab.control.named(name))[0].ipv4
    eventually(lambda: ca.fetch(client, address, PLAIN_DOMAIN) == backend, 300, 0.1)
    return time.perf_counter() - started


def edit_connector(kubernetes, name, route):
    """Return the seconds from `kubectl apply` until its tailscaled has stored that route as the one it advertises."""
    spec = {"hostname": name, "proxyClass": name.partition("-")[0], "subnetRouter": {"advertiseRoutes": [route]}}
    started = time.perf_counter()
    kubernetes.apply(resource("tailscale.com/v1alpha1", "Connector", name, spec))
    state = state_of(kubernetes, name)
    eventually(lambda: stored_profile(state).get("AdvertiseRoutes") == [route], 300, 0.1)
    return time.perf_counter() - started


def publish_ingress(kubernetes, ca, client, name, group):
    """Return the seconds from `kubectl apply` to the first answer of a group of one, once that advertises it."""
    lab, started = kubernetes.lab, time.perf_counter()
    kubernetes.apply(https_ingress(name, group, "web"))
    state = Secret(Namespace(kubernetes.cluster, "tailscale"), f"{group}-0")
    eventually(lambda: f"svc:{name}" in stored_services(state), 400, 0.1)
    address = service_address(lab, name)
    with _APPROVING:  # An approval replaces the last, and several Ingresses may be on their way.
        hosted = {each: [service_address(lab, each.removeprefix("svc:"))] for each in stored_services(state)}
        lab.control.approve_routes(lab.control.device(f"{group}-0"), services=hosted)
    # A connection that begins before the client has its route would wait out its whole timeout.
    eventually(lambda: client.connect(address, 443, timeout=0.3), 300).close()
    eventually(lambda: ca.fetch(client, address, f"{name}.{DOMAIN}") == "web", 300, 0.1)
    return time.perf_counter() - started


def publish_egress(kubernetes, name, group):
    """Return the seconds from `kubectl apply` until the node gets an answer at the cluster address of the Service."""
    started = time.perf_counter()
    kubernetes.apply(egress_service(name, group))

    def answers():
        own = kubernetes.cluster.get(f"/api/v1/namespaces/default/services/{name}")["spec"]["externalName"]
        made = kubernetes.cluster.get(f"/api/v1/namespaces/tailscale/services/{own.partition('.')[0]}")
        reply = traffic.request(kubernetes.machine, made["spec"]["clusterIP"], PORT, timeout=0.3)
        return reply.text == name

    eventually(answers, 300, 0.1)
    return time.perf_counter() - started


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
