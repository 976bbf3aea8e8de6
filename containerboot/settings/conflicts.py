"""Settings that are each valid, but cannot work in this mode."""

import re

from containerboot.base.errors import shown
from containerboot.settings.environment import Environment
from containerboot.settings.flags import daemon_flag
from containerboot.settings.model import Settings

LONGEST_SOCKET_PATH = 107
VIA_INGRESS = "EXPERIMENTAL_ALLOW_PROXYING_CLUSTER_TRAFFIC_VIA_INGRESS"
UDP_GRO = "TS_EXPERIMENTAL_ENABLE_FORWARDING_OPTIMIZATIONS"
TARGET_VARIABLES = ("TS_DEST_IP", "TS_EXPERIMENTAL_DEST_DNS_NAME", "TS_TAILNET_TARGET_IP", "TS_TAILNET_TARGET_FQDN")


def check_conflicts(env: Environment, settings: Settings) -> None:
    if settings.cert_dir and settings.cert_share:
        env.problems.append("CONTAINERBOOT_CERT_DIR cannot be used with TS_EXPERIMENTAL_CERT_SHARE. Remove one.")
    if settings.logs_out and settings.is_operators:
        env.problems.append(
            "CONTAINERBOOT_LOGOUT cannot be used in a Pod of the operator's, which would have no key to log in again."
            " Remove it."
        )
    if settings.userspace:
        _check_userspace(env, settings)
    if not settings.state_secret:
        fix = "Name one in TS_KUBE_SECRET" if settings.api_server else "Run this in a Kubernetes Pod, or remove it"
        env.problems += [
            f"{name} reports to the operator through a state Secret, and there is none. {fix}."
            for name in ("TS_INGRESS_PROXIES_CONFIG_PATH", "TS_EGRESS_PROXIES_CONFIG_PATH")
            if env.text(name)
        ]
    if len(settings.socket.encode(errors="replace")) > LONGEST_SOCKET_PATH:
        name = "--socket in TS_TAILSCALED_EXTRA_ARGS" if daemon_flag(settings.daemon_args, "socket") else "TS_SOCKET"
        env.problems.append(f"{name} is longer than the {LONGEST_SOCKET_PATH} bytes that Linux allows. Shorten it.")
    # The name goes into rules and chain names.
    if settings.needs_firewall and not re.fullmatch(r"[A-Za-z0-9_.-]{1,15}", settings.tunnel):
        env.problems.append(
            f"TS_TAILSCALED_EXTRA_ARGS names the tunnel {shown(settings.tunnel)}, which cannot go in a firewall rule."
            " Use up to 15 letters, digits, '_', '.' and '-'."
        )


def _check_userspace(env: Environment, settings: Settings) -> None:
    names = [name for name in TARGET_VARIABLES if env.text(name)] + (
        [VIA_INGRESS] if settings.cluster_traffic_ip else []
    )
    typed = env.text("TS_USERSPACE")
    cause = f"TS_USERSPACE={shown(typed)} counts as true" if typed else "TS_USERSPACE is true (the default)"
    fix = "Set TS_USERSPACE=false"
    if settings.tunnel == "userspace-networking":
        cause = "TS_TAILSCALED_EXTRA_ARGS has --tun=userspace-networking"
        fix = "Remove that, set TS_USERSPACE=false"
    env.problems += [
        f"{name} needs kernel networking, but {cause}. {fix} and give the container NET_ADMIN." for name in names
    ]
    if settings.login.flags.get("accept-routes") == "true" and not settings.proxy_listeners:
        env.warnings.append(
            f"--accept-routes gives this container no route, since {cause}. {fix} and give the container NET_ADMIN,"
            " or have the app use a proxy at TS_SOCKS5_SERVER."
        )
