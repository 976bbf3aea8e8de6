"""The environment as one value, or every problem with it at once."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from containerboot.base.addresses import Address, Endpoint, maybe_address, parse_address, parse_endpoint
from containerboot.base.errors import Fatal, shown
from containerboot.settings.environment import Environment
from containerboot.settings.flags import daemon_flag
from containerboot.settings.login import AskCli, Login, check_unused_in_config_mode, read_login
from containerboot.settings.values import parse_dns_name, parse_duration, parse_words

DEFAULT_SOCKET = "/tmp/tailscaled.sock"
DEFAULT_TUNNEL = "tailscale0"
DEFAULT_BOOT_SECONDS = 60.0
LONGEST_SOCKET_PATH = 107
VIA_INGRESS = "EXPERIMENTAL_ALLOW_PROXYING_CLUSTER_TRAFFIC_VIA_INGRESS"
UDP_GRO = "TS_EXPERIMENTAL_ENABLE_FORWARDING_OPTIMIZATIONS"
LOG_LEVELS = ("debug", "info", "warning", "error")
LOG_FORMATS = ("text", "json")


class Settings(NamedTuple):
    login: Login
    config_dir: str
    boot_seconds: float | None  # None: the default, which does not bound the wait for a person.
    drain_seconds: float

    socket: str
    state_dir: str
    kube_secret: str
    userspace: bool
    tunnel: str
    socks5_server: str
    http_proxy: str
    daemon_args: tuple[str, ...]

    dest_ip: Address | None
    dest_dns_name: str
    target_ip: Address | None
    target_fqdn: str
    cluster_traffic_ip: Address | None
    ingress_path: str
    egress_dir: str
    firewall_mode: str
    udp_gro: bool

    serve_config: str
    auto_advertise: bool
    cert_share: str  # "rw", "ro" or ""

    local_listener: Endpoint | None
    health_listener: Endpoint | None
    debug_listener: Endpoint | None
    health_check: bool
    metrics: bool

    api_server: Endpoint | None  # None outside Kubernetes.
    api_server_from_env: bool
    pod_name: str
    pod_uid: str
    pod_ips: tuple[Address, ...]

    warnings: tuple[str, ...]

    @property
    def state_secret(self) -> str:
        """The Secret that we report to. Outside Kubernetes only tailscaled uses `kube_secret`."""
        return self.kube_secret if self.api_server else ""

    @property
    def has_rules(self) -> bool:
        single = self.dest_ip or self.dest_dns_name or self.target_ip or self.target_fqdn or self.cluster_traffic_ip
        return not self.userspace and bool(single or self.ingress_path or self.egress_dir)

    @property
    def follows_peers(self) -> bool:
        return bool(self.target_fqdn or self.egress_dir)

    @property
    def egress_path(self) -> str:
        return self.egress_dir and f"{self.egress_dir.rstrip('/')}/egress-services"

    @property
    def serve_config_is_inline(self) -> bool:
        return self.serve_config.startswith("{")

    @property
    def state_is_in_memory(self) -> bool:
        state = daemon_flag(self.daemon_args, "state")
        return not (self.kube_secret or self.state_dir) if state is None else state.startswith("mem:")


def parse_settings(environ: Mapping[str, str], ask_cli: AskCli = dict) -> Settings:
    env = Environment(environ)
    env.check_encoding()
    login = read_login(env, ask_cli)
    config_dir = env.text("TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR")
    if config_dir:
        check_unused_in_config_mode(env, login)
    api_server = _api_server(env)
    daemon_args = env.parsed("TS_TAILSCALED_EXTRA_ARGS", parse_words) or ()
    tunnel = (daemon_flag(daemon_args, "tun") or "").partition(",")[0]
    userspace = env.boolean("TS_USERSPACE", default=True)
    health_check, metrics = env.boolean("TS_ENABLE_HEALTH_CHECK"), env.boolean("TS_ENABLE_METRICS")
    egress_dir = env.text("TS_EGRESS_PROXIES_CONFIG_PATH")
    drain_seconds = env.parsed("CONTAINERBOOT_DRAIN", _parse_drain)
    env.choice("CONTAINERBOOT_LOG_LEVEL", LOG_LEVELS)
    env.choice("CONTAINERBOOT_LOG_FORMAT", LOG_FORMATS)
    settings = Settings(
        login=login,
        config_dir=config_dir,
        boot_seconds=env.parsed("TS_BOOT_TIMEOUT", parse_duration),
        drain_seconds=(20.0 if api_server else 5.0) if drain_seconds is None else drain_seconds,
        socket=socket_path(environ),
        state_dir=env.text("TS_STATE_DIR"),
        kube_secret=_kube_secret(env, in_kubernetes=api_server is not None),
        userspace=userspace or tunnel == "userspace-networking",
        tunnel=tunnel or DEFAULT_TUNNEL,
        socks5_server=env.text("TS_SOCKS5_SERVER"),
        http_proxy=env.text("TS_OUTBOUND_HTTP_PROXY_LISTEN"),
        daemon_args=daemon_args,
        dest_ip=_target_address(env, "TS_DEST_IP", "TS_EXPERIMENTAL_DEST_DNS_NAME"),
        dest_dns_name=env.parsed("TS_EXPERIMENTAL_DEST_DNS_NAME", _parse_host) or "",
        target_ip=_target_address(env, "TS_TAILNET_TARGET_IP", "TS_TAILNET_TARGET_FQDN"),
        target_fqdn=env.parsed("TS_TAILNET_TARGET_FQDN", parse_dns_name) or "",
        cluster_traffic_ip=_cluster_traffic_ip(env),
        ingress_path=env.text("TS_INGRESS_PROXIES_CONFIG_PATH"),
        egress_dir=egress_dir,
        firewall_mode=env.choice("TS_DEBUG_FIREWALL_MODE", ("auto", "iptables", "nftables")),
        udp_gro=env.boolean(UDP_GRO),
        serve_config=env.text("TS_SERVE_CONFIG"),
        auto_advertise=env.boolean("TS_EXPERIMENTAL_SERVICE_AUTO_ADVERTISEMENT", default=not config_dir),
        cert_share=_cert_share(env),
        local_listener=_local_listener(env) if health_check or metrics or egress_dir else None,
        health_listener=env.parsed("TS_HEALTHCHECK_ADDR_PORT", parse_endpoint),
        debug_listener=env.parsed("TS_DEBUG_ADDR_PORT", parse_endpoint),
        health_check=health_check,
        metrics=metrics,
        api_server=api_server,
        api_server_from_env=env.text("TS_KUBERNETES_READ_API_SERVER_ADDRESS_FROM_ENV").lower() == "true",
        pod_name=env.text("POD_NAME"),
        pod_uid=env.text("POD_UID"),
        pod_ips=_pod_ips(env),
        warnings=(),
    )
    _check_modes(env, settings)
    _check_daemon(env, settings)
    if env.problems:
        raise Fatal(*env.problems)
    return settings._replace(warnings=(*env.warnings, *env.near_misses()))


def socket_path(environ: Mapping[str, str]) -> str:
    """Where tailscaled listens. `status` and `health` need this even if other settings are wrong."""
    env = Environment(environ)
    daemon_args = env.parsed("TS_TAILSCALED_EXTRA_ARGS", parse_words) or ()
    return daemon_flag(daemon_args, "socket") or env.text("TS_SOCKET") or DEFAULT_SOCKET


def _api_server(env: Environment) -> Endpoint | None:
    def parse_port(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,5}", text) or int(text) > 65535:
            raise ValueError("is not a port. Remove it: the kubelet sets it")
        return int(text)

    host = env.text("KUBERNETES_SERVICE_HOST")
    return Endpoint(host, env.parsed("KUBERNETES_SERVICE_PORT_HTTPS", parse_port) or 443) if host else None


def _kube_secret(env: Environment, *, in_kubernetes: bool) -> str:
    def parse(text: str) -> str:
        if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", text):
            hint = " Define POD_NAME before it, or $(POD_NAME) is not filled in." if "$" in text else ""
            raise ValueError(f"cannot name a Secret.{hint} Use lower-case letters, digits, '-' and '.'")
        return text

    if not env.is_set("TS_KUBE_SECRET"):
        return "tailscale" if in_kubernetes else ""
    return env.parsed("TS_KUBE_SECRET", parse) or ""


def _target_address(env: Environment, name: str, by_name: str) -> Address | None:
    def parse(text: str) -> Address:
        if address := maybe_address(text):
            return address
        raise ValueError(f"is not an IP address. Give one address with no port or prefix, or put a name in {by_name}")

    if env.text(name) and env.text(by_name):
        env.problems.append(f"{name} and {by_name} both name the target. Remove one.")
    return env.parsed(name, parse)


def _parse_host(text: str) -> str:
    return maybe_address(text) or parse_dns_name(text)


def _parse_drain(text: str) -> float:
    return parse_duration(f"{text}s" if text[-1].isdigit() else text)


def _cluster_traffic_ip(env: Environment) -> Address | None:
    if not env.boolean(VIA_INGRESS):
        return None
    if not env.text("TS_SERVE_CONFIG"):
        env.problems.append(f"{VIA_INGRESS} needs TS_SERVE_CONFIG, or nothing would answer. Set it, or remove this.")
    if not env.text("POD_IP"):
        env.problems.append(f"{VIA_INGRESS} needs POD_IP. Set it from the field status.podIP.")
    return env.parsed("POD_IP", parse_address)


def _cert_share(env: Environment) -> str:
    if not env.boolean("TS_EXPERIMENTAL_CERT_SHARE"):
        return ""
    return "rw" if env.text("POD_NAME").endswith("-0") else "ro"


def _local_listener(env: Environment) -> Endpoint:
    return env.parsed("TS_LOCAL_ADDR_PORT", parse_endpoint) or Endpoint("::", 9002)


def _pod_ips(env: Environment) -> tuple[Address, ...]:
    if not env.is_set("POD_IPS"):
        return ()
    items = env.text("POD_IPS").replace(",", " ").split()
    addresses = tuple(filter(None, map(maybe_address, items)))
    if not 1 <= len(addresses) == len(items) <= 2:
        env.problems.append(
            f"POD_IPS={shown(env.text('POD_IPS'))} is not one or two IP addresses. Set it from the field status.podIPs."
        )
    return addresses


def _check_modes(env: Environment, settings: Settings) -> None:
    groups = [name for name in ("TS_INGRESS_PROXIES_CONFIG_PATH", "TS_EGRESS_PROXIES_CONFIG_PATH") if env.text(name)]
    if settings.userspace:
        targets = ("TS_DEST_IP", "TS_EXPERIMENTAL_DEST_DNS_NAME", "TS_TAILNET_TARGET_IP", "TS_TAILNET_TARGET_FQDN")
        names = [name for name in targets if env.text(name)]
        names += [name for name, on in ((UDP_GRO, settings.udp_gro), (VIA_INGRESS, settings.cluster_traffic_ip)) if on]
        cause, fix = "TS_USERSPACE is true (the default)", "Set TS_USERSPACE=false"
        if settings.tunnel == "userspace-networking":
            cause, fix = (
                "TS_TAILSCALED_EXTRA_ARGS has --tun=userspace-networking",
                "Remove that, set TS_USERSPACE=false",
            )
        env.problems += [
            f"{name} needs kernel networking, but {cause}. {fix} and give the container NET_ADMIN." for name in names
        ]
    if not settings.state_secret:
        env.problems += [
            f"{name} reports to the operator through a state Secret, and there is none."
            " Run this in a Kubernetes Pod, with TS_KUBE_SECRET not empty."
            for name in groups
        ]
    if settings.health_listener and settings.health_check:
        env.problems.append(
            "TS_HEALTHCHECK_ADDR_PORT and TS_ENABLE_HEALTH_CHECK both ask for /healthz."
            " Remove the first and put its address in TS_LOCAL_ADDR_PORT."
        )
    elif settings.health_listener:
        env.warnings.append(
            "TS_HEALTHCHECK_ADDR_PORT is deprecated. Use TS_ENABLE_HEALTH_CHECK=true and TS_LOCAL_ADDR_PORT."
        )


def _check_daemon(env: Environment, settings: Settings) -> None:
    if len(settings.socket.encode(errors="replace")) > LONGEST_SOCKET_PATH:
        env.problems.append(f"TS_SOCKET is longer than the {LONGEST_SOCKET_PATH} bytes that Linux allows. Shorten it.")
    # The name goes into rules and chain names.
    if settings.has_rules and not re.fullmatch(r"[A-Za-z0-9_.-]{1,15}", settings.tunnel):
        env.problems.append(
            f"TS_TAILSCALED_EXTRA_ARGS names the tunnel {shown(settings.tunnel)}, which cannot go in a firewall rule."
            " Use up to 15 letters, digits, '_', '.' and '-'."
        )
