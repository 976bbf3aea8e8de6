"""Entries of the files that the operator writes."""


def ingress_entry(*pairs):
    """From (Service address, backend) pairs."""
    return {
        f"IPv{6 if ':' in service_ip else 4}Mapping": {"TailscaleServiceIP": service_ip, "ClusterIP": backend}
        for service_ip, backend in pairs
    }


def egress_entry(match_port, *, ip="", fqdn="", target_port=8080, protocols=("TCP", "UDP"), health_url=""):
    return {
        "healthCheckEndpoint": health_url,
        "tailnetTarget": {"ip": ip, "fqdn": fqdn},
        "ports": [{"protocol": protocol, "matchPort": match_port, "targetPort": target_port} for protocol in protocols],
    }


def site(backend, host="${TS_CERT_DOMAIN}", port=80):
    """A serve config, or one Service's part of it, that proxies one site."""
    return {
        "TCP": {str(port): {"HTTPS" if port == 443 else "HTTP": True}},
        "Web": {f"{host}:{port}": {"Handlers": {"/": {"Proxy": f"http://{backend}:8080/"}}}},
    }


def many_ingress(count, *, dual_stack=False):
    def entry(number):
        high, low = divmod(number, 250)
        pairs = [(f"100.100.{high}.{low + 1}", f"10.43.{high}.{low + 1}")]
        if dual_stack:
            pairs.append((f"fd7a:115c:a1e0::9:{number + 1:x}", f"fd00:43::{number + 1:x}"))
        return ingress_entry(*pairs)

    return {f"svc:service-{number:05}": entry(number) for number in range(count)}


def many_egress(count):
    return {
        f"apps-service-{number:05}": egress_entry(
            10_000 + number, ip=f"100.90.{number // 250}.{number % 250 + 1}", protocols=("TCP",)
        )
        for number in range(count)
    }
