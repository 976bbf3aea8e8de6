"""What each mode is called."""

from collections.abc import Iterator

from containerboot.settings.model import Settings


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
    elif settings.serves or settings.udp_words:
        yield "serve proxy"
    if settings.egress_dir:
        yield "egress ProxyGroup replica"
    if settings.login.routes:
        yield "subnet router"


def describe_extras(settings: Settings) -> dict[str, str]:
    """Those that are on, by name."""
    owner = " for {}:{}".format(*settings.cert_owner) if settings.cert_owner else ""
    bypass = f", bypassed for {', '.join(settings.bypass)}" if settings.bypass else ""
    extras = {
        "serve": " ".join(map(str, (*settings.serve_words, *settings.udp_words))),
        "kill_switch": settings.kill_switch and f"on{bypass}",
        "cert_dir": settings.cert_dir and f"tls.crt and tls.key in {settings.cert_dir}{owner}",
        "daemon_log": settings.quiet_daemon and "quiet",
        "logout": settings.logs_out and "at stop",
    }
    return {name: text for name, text in extras.items() if text}


def describe_state(settings: Settings) -> str:
    if settings.state_is_in_memory:
        return "memory"
    if settings.kube_secret:
        return f"Secret {settings.kube_secret}"
    return f"directory {settings.state_dir}" if settings.state_dir else "the place that TS_TAILSCALED_EXTRA_ARGS names"
