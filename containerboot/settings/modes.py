"""What each mode is called and what it needs from the host."""

from collections.abc import Iterator

from containerboot.base.addresses import family
from containerboot.settings.model import Settings


def forwarding_needs(settings: Settings) -> dict[int, str]:
    """Each family that must be forwarded from the start, with the setting that needs it."""
    if settings.userspace:
        return {}
    needs = {family(route): f"the route {route}" for route in settings.login.routes}
    if settings.target_fqdn:
        needs[4] = "TS_TAILNET_TARGET_FQDN"
    for name, address in (("TS_TAILNET_TARGET_IP", settings.target_ip), ("TS_DEST_IP", settings.dest_ip)):
        if address:
            needs[family(address)] = f"{name}={address}"
    return needs


def describe_mode(settings: Settings) -> str:
    network = "userspace" if settings.userspace else "kernel"
    return f"{network} {', '.join(_roles(settings)) or 'node'}"


def _roles(settings: Settings) -> Iterator[str]:
    if backend := settings.dest_ip or settings.dest_dns_name:
        yield f"ingress proxy to {backend}"
    if target := settings.target_ip or settings.target_fqdn:
        yield f"egress proxy to {target}"
    if settings.ingress_path:
        yield "ingress ProxyGroup replica"
    elif settings.serve_config:
        yield "serve proxy"
    if settings.egress_dir:
        yield "egress ProxyGroup replica"
    if settings.login.routes:
        yield "subnet router"


def describe_state(settings: Settings) -> str:
    if settings.state_is_in_memory:
        return "memory"
    if settings.kube_secret:
        return f"Secret {settings.kube_secret}"
    return f"directory {settings.state_dir}" if settings.state_dir else "the place that TS_TAILSCALED_EXTRA_ARGS names"
