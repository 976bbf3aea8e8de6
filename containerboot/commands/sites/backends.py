"""The links that are the owner's own objects: the Ingress or the annotation, the Service, and its endpoints."""

from collections.abc import Iterator
from typing import NamedTuple

from containerboot.base.addresses import join_host_port
from containerboot.commands.output import FAIL, OK, WARN
from containerboot.commands.sites.find import Role, Site
from containerboot.commands.sites.link import NOT_CHECKED, Link
from containerboot.commands.sites.view import View
from containerboot.kube.objects import EndpointSlice, Ingress, Service, ServiceBackend, ServicePort
from containerboot.serve.advice import TO_SPEAK_TLS

SERVICE = "service"
ENDPOINTS = "endpoints"
_USUAL_TLS_PORTS = (443, 8443, "https")


class Backend(NamedTuple):
    service: Service
    port: ServicePort

    @property
    def address(self) -> str:
        return join_host_port(self.service.spec.cluster_ip, self.port.port)


def source_link(site: Site) -> Link:
    source = site.source
    name = str(source)
    on_group = f" on ProxyGroup {site.group}" if site.group else ""
    if isinstance(source, Ingress):
        return _ingress_link(site, source, on_group)
    if site.role is Role.IGNORED:
        fix = 'Annotate it with tailscale.com/expose: "true", or put an Ingress of the class tailscale in front of it.'
        return Link("annotation", FAIL, name, f"{name} asks nothing of the operator. {fix}")
    if site.role is Role.FORWARD:
        return Link("annotation", OK, name, f"{name} is offered to the tailnet as {site.label}{on_group}.")
    if site.group and (source.spec.type != "ExternalName" or not source.spec.ports):
        fix = "Give it the type ExternalName, and list its ports."
        return Link("annotation", FAIL, name, f"{name} is not as a ProxyGroup needs it. {fix}")
    return Link("annotation", OK, name, f"{name} leads to {site.target}{on_group}.")


def _ingress_link(site: Site, ingress: Ingress, on_group: str) -> Link:
    name = str(ingress)
    if site.role is Role.IGNORED:
        has = f"the class {ingress.spec.ingress_class_name}" if ingress.spec.ingress_class_name else "no class"
        return Link("ingress", FAIL, name, f"{name} has {has}. Set its ingressClassName to tailscale.")
    taken = _paths_taken(site)
    if ignored := next((host for host, _, _ in site.paths() if not _is_own_host(site, host)), None):
        why = f"{name} has a rule for the host {ignored}, which the operator ignores. Leave `host:` out."
        return Link("ingress", WARN if taken else FAIL, name, why)
    if not taken:
        return Link("ingress", FAIL, name, f"{name} names no Service. Give it a defaultBackend or a rule.")
    routes = ", ".join(f"{path} to {backend.name}:{backend.port}" for path, backend in taken.items())
    return Link("ingress", OK, name, f"{name}{on_group} sends {routes}.")


def _is_own_host(site: Site, host: str) -> bool:
    if not (host and site.group):
        return host in ("", site.tls_host)
    # There it must be the whole name, which is known only once it is published.
    return host in site.published if site.published else host.startswith(f"{site.label}.") and host.endswith(".ts.net")


def _paths_taken(site: Site) -> dict[str, ServiceBackend]:
    return {path: backend for host, path, backend in site.paths() if _is_own_host(site, host)}


def backends_of(site: Site, view: View) -> list[Backend]:
    return [backend for _, backends in _judged(site, view) for backend in backends]


def service_links(site: Site, view: View) -> list[Link]:
    return [link for link, _ in _judged(site, view)]


def _judged(site: Site, view: View) -> Iterator[tuple[Link, list[Backend]]]:
    if isinstance(site.source, Ingress):
        for wanted in dict.fromkeys(_paths_taken(site).values()):
            yield _behind_ingress(site, wanted, view.get(Service, site.namespace, wanted.name))
    elif site.role is Role.EGRESS:
        yield _of_egress(site, site.source, view)
    else:
        yield _forwarded(site.source)


def _behind_ingress(site: Site, wanted: ServiceBackend, service: Service | None) -> tuple[Link, list[Backend]]:
    name = f"Service {site.namespace}/{wanted.name}"
    if service is None:
        return Link(SERVICE, FAIL, name, f"{name} does not exist. Create it, or correct its name in {site.source}."), []
    if service.spec.cluster_ip in ("", "None"):
        return _without_address(service), []
    ports = [each for each in service.spec.ports if each.protocol == "TCP"]
    port = next((each for each in ports if str(wanted.port) in (each.name, str(each.port))), None)
    if port is None:
        has = ", ".join(f"{each.port} ({each.name})" if each.name else str(each.port) for each in ports) or "none"
        why = f"{name} has no TCP port {wanted.port}, which {site.source} names. It has {has}. Correct the Ingress."
        return Link(SERVICE, FAIL, name, why), []
    backend = Backend(service, port)
    is_sent_tls = port.port == 443 or wanted.port.name == "https"
    seems_to_speak_tls = port.app_protocol.lower() == "https" or {port.name, port.target_port} & {*_USUAL_TLS_PORTS}
    if seems_to_speak_tls and not is_sent_tls:
        fix = f"{TO_SPEAK_TLS[True]}."
        why = f"Port {port.port} of {name} looks like one for TLS, and the proxy sends it plain HTTP. If it is, {fix}"
        return Link(SERVICE, WARN, name, why), [backend]
    return Link(SERVICE, OK, name, f"{name} has port {wanted.port}, at {backend.address}."), [backend]


def _without_address(service: Service) -> Link:
    why = f"{service} has no ClusterIP, which the proxy needs. Use a Service that has one."
    return Link(SERVICE, FAIL, str(service), why)


def _forwarded(service: Service) -> tuple[Link, list[Backend]]:
    if service.spec.type == "ExternalName":
        return Link(SERVICE, OK, str(service), f"{service} stands for {service.spec.external_name}."), []
    if service.spec.cluster_ip in ("", "None"):
        return _without_address(service), []
    ports = ", ".join(str(each.port) for each in service.spec.ports)
    link = Link(SERVICE, OK, str(service), f"{service} is at {service.spec.cluster_ip}, on {ports}.")
    return link, [Backend(service, port) for port in service.spec.ports]


def _of_egress(site: Site, service: Service, view: View) -> tuple[Link, list[Backend]]:
    """The operator points the owner's Service at one of its own, which leads to the proxy."""
    name, namespace, *_ = f"{service.spec.external_name}.".split(".")
    made = view.get(Service, namespace, name) if ".svc" in service.spec.external_name and name and namespace else None
    if made is None:
        why = (
            f"{service} does not lead to the proxy, since its externalName is {service.spec.external_name or 'empty'}."
        )
        said = view.operators_word(site)
        fix = (
            f"The operator says: {said}."
            if said
            else "The operator sets that field: keep other tools from resetting it."
        )
        return Link(SERVICE, FAIL, str(service), f"{why} {fix}"), []
    own_ports = {each.port for each in service.spec.ports}
    link = Link(SERVICE, OK, str(service), f"{service} leads to the operator's {made}.")
    return link, [Backend(made, port) for port in made.spec.ports if port.port in own_ports]


def endpoint_links(site: Site, view: View) -> list[Link]:
    backends = backends_of(site, view)
    if not backends and any(link.result == FAIL for link in service_links(site, view)):
        return [Link(ENDPOINTS, NOT_CHECKED, "", "There is no port to look behind.")]
    return list(dict.fromkeys(_endpoints_link(site, backend, view) for backend in backends))


def _endpoints_link(site: Site, backend: Backend, view: View) -> Link:
    service, port = backend
    slices = view.labelled(
        EndpointSlice, service.metadata.namespace, {"kubernetes.io/service-name": service.metadata.name}
    )
    ready: dict[int, int] = {}  # By the port of the Pods. A Pod of two families is in two slices.
    for each in slices:
        count = sum(endpoint.conditions.ready is not False for endpoint in each.endpoints or ())
        for number in (listed.port for listed in each.ports or () if listed.name == port.name and count):
            ready[number] = max(ready.get(number, 0), count)
    if ready:
        ports = ", ".join(map(str, ready))
        return Link(
            ENDPOINTS, OK, str(service), f"{service} sends port {port.port} to port {ports} of ready endpoints."
        )
    return Link(ENDPOINTS, FAIL, str(service), f"{service} has no ready endpoints. {_why_none(site, backend, slices)}")


def _why_none(site: Site, backend: Backend, slices: list[EndpointSlice]) -> str:
    endpoints = [endpoint for each in slices for endpoint in each.endpoints or ()]
    selector = ",".join(f"{key}={value}" for key, value in backend.service.spec.selector.items())
    if site.role is Role.EGRESS:
        return "The operator lists a replica there once that has the config in force. Read the operator's log."
    if not selector:
        return f"It has no selector, so give it one, or an EndpointSlice with a port named {backend.port.name!r}."
    if endpoints and all(each.conditions.ready is False for each in endpoints):
        return f"No Pod with {selector} is ready. Run `kubectl describe pod -n {site.namespace} -l {selector}`."
    if endpoints or isinstance(backend.port.target_port, str):
        return f"No Pod with {selector} has a port {backend.port.target_port}. Start one, or correct targetPort."
    return f"No running Pod has the labels {selector}. Start one, or correct the selector."
