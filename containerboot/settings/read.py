"""The environment into Settings, or into every problem with it at once."""

import re
from collections.abc import Callable, Mapping

from containerboot.base.addresses import Address, Endpoint, maybe_address, parse_address, parse_endpoint
from containerboot.base.errors import Fatal, shown
from containerboot.settings.conflicts import UDP_GRO, VIA_INGRESS, check_conflicts
from containerboot.settings.environment import KERNEL_MODE_FIX, Environment
from containerboot.settings.flags import daemon_flag
from containerboot.settings.kill_switch import read_bypass, read_kill_switch
from containerboot.settings.login import AskCli, config_file_login, read_login
from containerboot.settings.model import DEFAULT_SOCKET, DEFAULT_TUNNEL, LOG_FORMATS, LOG_LEVELS, Settings
from containerboot.settings.serve_rules import in_place_of, read_serve_rules
from containerboot.settings.values import parse_boolean, parse_dns_name, parse_duration, parse_seconds

NO_TUNNEL = "userspace-networking"
# Every variable that we read. A test holds docs/settings.md to this list.
VARIABLES = (
    *("TS_AUTHKEY", "TS_AUTHKEY_FILE", "TS_AUTH_KEY", "TS_AUTH_KEY_FILE", "TS_AUTH_ONCE", "TS_BOOT_TIMEOUT"),
    *("TS_AUDIENCE", "TS_CLIENT_ID", "TS_CLIENT_SECRET", "TS_CLIENT_SECRET_FILE", "TS_ID_TOKEN", "TS_ID_TOKEN_FILE"),
    *("TS_ACCEPT_DNS", "TS_EXTRA_ARGS", "TS_HOSTNAME", "TS_ROUTES", "TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR"),
    *("TS_KUBE_SECRET", "TS_SOCKET", "TS_STATE_DIR", "TS_TAILSCALED_EXTRA_ARGS", "TS_USERSPACE"),
    *("TS_OUTBOUND_HTTP_PROXY_LISTEN", "TS_SOCKS5_SERVER", "TS_DEBUG_FIREWALL_MODE", UDP_GRO, VIA_INGRESS),
    *("TS_DEST_IP", "TS_EXPERIMENTAL_DEST_DNS_NAME", "TS_TAILNET_TARGET_FQDN", "TS_TAILNET_TARGET_IP"),
    *("TS_EGRESS_PROXIES_CONFIG_PATH", "TS_INGRESS_PROXIES_CONFIG_PATH"),
    *("TS_EXPERIMENTAL_CERT_SHARE", "TS_EXPERIMENTAL_SERVICE_AUTO_ADVERTISEMENT", "TS_SERVE_CONFIG"),
    *("TS_ENABLE_HEALTH_CHECK", "TS_ENABLE_METRICS", "TS_HEALTHCHECK_ADDR_PORT", "TS_LOCAL_ADDR_PORT"),
    *("TS_DEBUG_ADDR_PORT", "TS_INTERNAL_APP", "TS_KUBERNETES_READ_API_SERVER_ADDRESS_FROM_ENV"),
    *("KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT_HTTPS", "POD_IP", "POD_IPS", "POD_NAME", "POD_UID"),
    *("CONTAINERBOOT_BYPASS", "CONTAINERBOOT_KILL_SWITCH", "CONTAINERBOOT_SERVE", "CONTAINERBOOT_PROBE_BACKENDS"),
    *("CONTAINERBOOT_CERT_DIR", "CONTAINERBOOT_CERT_OWNER", "CONTAINERBOOT_DRAIN", "CONTAINERBOOT_LOGOUT"),
    *("CONTAINERBOOT_DAEMON_LOG", "CONTAINERBOOT_LOG_FORMAT", "CONTAINERBOOT_LOG_LEVEL"),
    *("CONTAINERBOOT_FAILOVER", "CONTAINERBOOT_WATCH"),
)


def parse_settings(
    environ: Mapping[str, str],
    ask_cli: AskCli = dict,
    may_have_login: Callable[[Settings], bool] = lambda _: False,
    can_have_tunnel: Callable[[str], bool] = lambda _: False,
) -> Settings:
    """Return the settings, or raise Fatal with every problem. A saved login excuses what stops only `tailscale up`."""
    env = Environment(environ, VARIABLES)
    settings = _read(env, ask_cli, can_have_tunnel)
    if env.problems and env.loose_switches:
        # `yes` means the default to Tailscale's entrypoint, so reading it as meant must not be what stops a start.
        plain = Environment({name: environ[name] for name in environ if name not in env.loose_switches}, VARIABLES)
        fallback = _read(plain, ask_cli, can_have_tunnel)
        if not plain.problems:
            for name in env.loose_switches:
                plain.ignore(
                    name, f"is left at its default, as by Tailscale's entrypoint, since {env.problems[0][:-1]}"
                )
            env = plain
            settings = fallback
    refusals = settings.login.refusals
    if refusals and may_have_login(settings):
        env.warnings += [f"{refusal} Until then only a saved login works." for refusal in refusals]
    else:
        env.problems += refusals
    if env.problems:
        raise Fatal(*env.problems)
    return settings._replace(warnings=(*env.warnings, *env.near_misses(in_place_of)))


def _read(env: Environment, ask_cli: AskCli, can_have_tunnel: Callable[[str], bool]) -> Settings:
    config_dir = env.text("TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR")
    login = config_file_login(env) if config_dir else read_login(env, ask_cli)
    api_server = _api_server(env)
    daemon_args = env.words("TS_TAILSCALED_EXTRA_ARGS")
    tunnel = _tunnel(daemon_args)
    userspace = env.boolean("TS_USERSPACE", default=True) or tunnel == NO_TUNNEL
    if login.flags.get("exit-node") and not (env.text("TS_USERSPACE") or _has_proxy(env, daemon_args)):
        userspace = tunnel == NO_TUNNEL or not can_have_tunnel(tunnel)  # Nothing could use the exit node otherwise.
    health_check = env.boolean("TS_ENABLE_HEALTH_CHECK")
    metrics = env.boolean("TS_ENABLE_METRICS")
    egress_dir = env.text("TS_EGRESS_PROXIES_CONFIG_PATH")
    local_listener = _local_listener(env) if health_check or metrics or egress_dir else None
    # The operator advertises Services through the config file, and before v1.102 does not say so.
    is_operators = bool(env.text("TS_INTERNAL_APP") or env.text("TS_INGRESS_PROXIES_CONFIG_PATH")) and bool(config_dir)
    switches = ("TS_ENABLE_HEALTH_CHECK", health_check), ("TS_ENABLE_METRICS", metrics)
    drain_seconds = env.parsed("CONTAINERBOOT_DRAIN", parse_seconds, otherwise="it has no effect")
    read_log_options(env)
    settings = Settings(
        login=login,
        config_dir=config_dir,
        boot_seconds=env.parsed("TS_BOOT_TIMEOUT", _parse_deadline, otherwise="it has no effect"),
        drain_seconds=(20.0 if api_server else 5.0) if drain_seconds is None else drain_seconds,
        drain_is_set=drain_seconds is not None,
        socket=_socket(env, daemon_args),
        state_dir=env.text("TS_STATE_DIR"),
        kube_secret=_kube_secret(env, in_kubernetes=api_server is not None),
        userspace=userspace,
        tunnel=tunnel,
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
        firewall_mode=_firewall_mode(env, userspace=userspace),
        udp_gro=_udp_gro(env, userspace=userspace),
        serve_config=env.text("TS_SERVE_CONFIG"),
        auto_advertise=env.boolean("TS_EXPERIMENTAL_SERVICE_AUTO_ADVERTISEMENT", default=not is_operators),
        probes_backends=env.boolean("CONTAINERBOOT_PROBE_BACKENDS", default=True),
        cert_share=_cert_share(env),
        local_listener=local_listener,
        health_listener=_health_listener(env, local_listener if health_check else None),
        debug_listener=env.parsed("TS_DEBUG_ADDR_PORT", parse_endpoint, otherwise="/debug/ is not served"),
        health_check=health_check,
        metrics=metrics,
        api_server=api_server,
        api_server_from_env=env.text("TS_KUBERNETES_READ_API_SERVER_ADDRESS_FROM_ENV").lower() == "true",
        operator_app=env.text("TS_INTERNAL_APP"),
        pod_name=env.text("POD_NAME"),
        pod_uid=env.text("POD_UID"),
        pod_ips=_pod_ips(env),
        warnings=(),
        needs_local_listener=bool(egress_dir)
        or any(is_on and name not in env.loose_switches for name, is_on in switches),
    )
    settings = _with_operator_features(env, _with_sidecar_features(env, settings))
    check_conflicts(env, settings)
    env.check_encoding()
    env.check_comments()
    return settings


def _with_sidecar_features(env: Environment, settings: Settings) -> Settings:
    """Add the features that Tailscale's entrypoint lacks. Only the kill switch is on without its variable."""
    serve_rules, udp_rules = read_serve_rules(env, userspace=settings.userspace)
    if any(word.service for word in serve_rules):
        advertises = env.boolean("TS_EXPERIMENTAL_SERVICE_AUTO_ADVERTISEMENT", default=True)
        settings = settings._replace(auto_advertise=advertises)
    exit_node = settings.login.flags.get("exit-node", "")
    if exit_node and settings.userspace:
        env.warnings.append(
            "--exit-node is not used by the app's traffic in userspace mode, but only by what is sent to"
            f" tailscaled's SOCKS5 or HTTP proxy. {KERNEL_MODE_FIX} and /dev/net/tun."
        )
    bypass = read_bypass(env)
    may_have_exit_node = bool(exit_node or settings.config_dir)
    kill_switch = read_kill_switch(env, bypass, userspace=settings.userspace, may_have_exit_node=may_have_exit_node)
    settings = settings._replace(serve_rules=serve_rules, udp_rules=udp_rules, bypass=bypass, kill_switch=kill_switch)
    cert_dir = env.text("CONTAINERBOOT_CERT_DIR")
    owner = env.parsed("CONTAINERBOOT_CERT_OWNER", _parse_owner)
    if owner and not cert_dir:
        env.ignore("CONTAINERBOOT_CERT_OWNER", "has no effect without CONTAINERBOOT_CERT_DIR. Set that, or remove this")
    logs_out = env.boolean("CONTAINERBOOT_LOGOUT")
    is_quiet = env.choice("CONTAINERBOOT_DAEMON_LOG", ("all", "quiet")) == "quiet"
    return settings._replace(cert_dir=cert_dir, cert_owner=owner, logs_out=logs_out, quiet_daemon=is_quiet)


def _with_operator_features(env: Environment, settings: Settings) -> Settings:
    """Add the features of the operator's Pods. Many kinds share a ProxyClass, so the others get no warning."""
    has_objects = settings.operator_app.startswith("k8s-operator") and bool(
        settings.config_dir and settings.state_secret
    )
    watch = env.parsed("CONTAINERBOOT_WATCH", parse_boolean, otherwise="it counts as not set")
    is_ingress_replica = has_objects and settings.is_replica and not settings.egress_dir
    return settings._replace(
        watches=has_objects and watch is not False,
        watch_is_asked_for=has_objects and watch is True,
        fails_over=env.boolean("CONTAINERBOOT_FAILOVER") and is_ingress_replica,
    )


def read_log_options(env: Environment) -> tuple[str, str]:
    """Return the log's level and format, which are needed before the other settings can be reported on."""
    return env.choice("CONTAINERBOOT_LOG_LEVEL", LOG_LEVELS), env.choice("CONTAINERBOOT_LOG_FORMAT", LOG_FORMATS)


def socket_path(environ: Mapping[str, str]) -> str:
    """Return where tailscaled listens. `status` and `health` need this even if other settings are wrong."""
    env = Environment(environ, VARIABLES)
    return _socket(env, env.words("TS_TAILSCALED_EXTRA_ARGS"))


def tunnel_name(environ: Mapping[str, str]) -> str:
    """Return the tunnel's name. The network is closed before the other settings are judged."""
    return _tunnel(Environment(environ, VARIABLES).words("TS_TAILSCALED_EXTRA_ARGS"))


def report_socket(daemon_socket: str) -> str:
    """Return where the entrypoint answers its commands."""
    return f"{daemon_socket}.boot"


def failure_note(daemon_socket: str) -> str:
    """Return where an entrypoint that has failed leaves the cause, for `health --wait`."""
    return f"{daemon_socket}.failed"


def _socket(env: Environment, daemon_args: tuple[str, ...]) -> str:
    return daemon_flag(daemon_args, "socket") or env.text("TS_SOCKET") or DEFAULT_SOCKET


def _tunnel(daemon_args: tuple[str, ...]) -> str:
    return (daemon_flag(daemon_args, "tun") or "").partition(",")[0] or DEFAULT_TUNNEL


def _has_proxy(env: Environment, daemon_args: tuple[str, ...]) -> bool:
    by_flag = daemon_flag(daemon_args, "socks5-server") or daemon_flag(daemon_args, "outbound-http-proxy-listen")
    return bool(by_flag or env.text("TS_SOCKS5_SERVER") or env.text("TS_OUTBOUND_HTTP_PROXY_LISTEN"))


def _api_server(env: Environment) -> Endpoint | None:
    def parse_port(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,5}", text) or int(text) > 65535:
            raise ValueError("is not a port. Remove it: the kubelet sets it")
        return int(text)

    if not (host := env.text("KUBERNETES_SERVICE_HOST")):
        return None
    return Endpoint(host, env.parsed("KUBERNETES_SERVICE_PORT_HTTPS", parse_port, otherwise="it is 443") or 443)


def _kube_secret(env: Environment, *, in_kubernetes: bool) -> str:
    def parse(text: str) -> str:
        if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", text):
            hint = " Define POD_NAME before it, or $(POD_NAME) is not filled in." if "$" in text else ""
            raise ValueError(f"cannot name a Secret.{hint} Use lower-case letters, digits, '-' and '.'")
        return text

    if not env.is_set("TS_KUBE_SECRET"):
        return "tailscale" if in_kubernetes else ""
    return env.parsed("TS_KUBE_SECRET", parse, otherwise="" if in_kubernetes else "it has no effect") or ""


def _target_address(env: Environment, name: str, by_name: str) -> Address | None:
    def parse(text: str) -> Address:
        if address := maybe_address(text):
            return address
        raise ValueError(f"is not an IP address. Give one address with no port or prefix, or put a name in {by_name}")

    if env.text(name) and env.text(by_name):
        env.problems.append(f"{name} and {by_name} both name the target. Remove one.")
    return env.parsed(name, parse)


def _parse_owner(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"([0-9]{1,9}):([0-9]{1,9})", text)):
        raise ValueError("is not a user's and a group's number. Write it like 999:999")
    return int(found[1]), int(found[2])


def _parse_host(text: str) -> str:
    return maybe_address(text) or parse_dns_name(text)


def _parse_deadline(text: str) -> float:
    if not (seconds := parse_duration(text)):
        raise ValueError("leaves no time to start. Write a longer one, such as 10m")
    return seconds


def _firewall_mode(env: Environment, *, userspace: bool) -> str:
    name = "TS_DEBUG_FIREWALL_MODE"
    modes = ("auto", "iptables", "nftables")
    if userspace and env.text(name).lower() not in ("", *modes):
        env.ignore(name, "has no effect in userspace mode, which has no firewall. Remove it")
        return ""
    return env.choice(name, modes)


def _udp_gro(env: Environment, *, userspace: bool) -> bool:
    wanted = env.boolean(UDP_GRO)
    if wanted and userspace:
        env.ignore(UDP_GRO, "has no effect in userspace mode. Remove it, or set TS_USERSPACE=false")
    return wanted and not userspace


def _cluster_traffic_ip(env: Environment) -> Address | None:
    if not env.boolean(VIA_INGRESS):
        return None
    if not env.text("TS_SERVE_CONFIG"):
        env.ignore(VIA_INGRESS, "has no effect without TS_SERVE_CONFIG. Set that, or remove this")
        return None
    if not env.text("POD_IP"):
        env.problems.append(f"{VIA_INGRESS} needs POD_IP. Set it from the field status.podIP.")
    return env.parsed("POD_IP", parse_address)


def _cert_share(env: Environment) -> str:
    if not env.boolean("TS_EXPERIMENTAL_CERT_SHARE"):
        return ""
    return "rw" if env.text("POD_NAME").endswith("-0") else "ro"


def _local_listener(env: Environment) -> Endpoint:
    return env.parsed("TS_LOCAL_ADDR_PORT", parse_endpoint) or Endpoint("::", 9002)


def _health_listener(env: Environment, serving_healthz: Endpoint | None) -> Endpoint | None:
    name = "TS_HEALTHCHECK_ADDR_PORT"
    listener = env.parsed(name, parse_endpoint)
    if listener and serving_healthz and listener.port == serving_healthz.port:
        env.ignore(name, "has no effect, since TS_ENABLE_HEALTH_CHECK serves /healthz on that port. Remove it")
        return None
    if listener:
        env.warnings.append(f"{name} is deprecated. Use TS_ENABLE_HEALTH_CHECK=true and TS_LOCAL_ADDR_PORT.")
    return listener


def _pod_ips(env: Environment) -> tuple[Address, ...]:
    items = env.text("POD_IPS").replace(",", " ").split()
    addresses = tuple(filter(None, map(maybe_address, items)))
    if not env.is_set("POD_IPS") or 1 <= len(addresses) == len(items) <= 2:
        return addresses
    # The operator finds a ProxyGroup's replicas by these addresses. Elsewhere they only label /healthz.
    is_needed = env.text("TS_INGRESS_PROXIES_CONFIG_PATH") or env.text("TS_EGRESS_PROXIES_CONFIG_PATH")
    (env.problems if is_needed else env.warnings).append(
        f"POD_IPS={shown(env.text('POD_IPS'))} is not one or two IP addresses. Set it from the field status.podIPs."
    )
    return ()
