"""The settings, as one value."""

import os
import re
from binascii import crc32
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from containerboot.base.addresses import Address, Endpoint, parse_endpoint
from containerboot.settings.flags import daemon_flag
from containerboot.settings.kill_switch import Bypass, KillSwitchSettings
from containerboot.settings.login import Login
from containerboot.settings.serve_rules import ServeRule

DEFAULT_SOCKET = "/tmp/tailscaled.sock"
DEFAULT_TUNNEL = "tailscale0"
DEFAULT_BOOT_SECONDS = 60.0
LOG_LEVELS = ("debug", "info", "warning", "error")  # As in base.log, which this module may not import.
LOG_FORMATS = ("text", "json")
_LOOPBACK = ("127.0.0.1", "::ffff:127.0.0.1")


class Settings(NamedTuple):
    login: Login
    config_dir: str
    boot_seconds: float | None  # None: the default, which does not bound the wait for a person.
    drain_seconds: float
    drain_is_set: bool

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
    probes_backends: bool
    cert_share: str  # "rw", "ro" or ""

    local_listener: Endpoint | None
    health_listener: Endpoint | None
    debug_listener: Endpoint | None
    health_check: bool
    metrics: bool

    api_server: Endpoint | None  # None outside Kubernetes.
    api_server_from_env: bool
    operator_app: str  # The kind of proxy, in the operator's words.
    pod_name: str
    pod_uid: str
    pod_ips: tuple[Address, ...]

    warnings: tuple[str, ...]

    serve_rules: tuple[ServeRule, ...] = ()
    udp_rules: tuple[ServeRule, ...] = ()
    bypass: Bypass = Bypass()
    kill_switch: KillSwitchSettings | None = None  # With a config file, see `for_config_file`.
    ends_with_tunnel: bool = False  # An exit node wants the kill switch, whose rules cannot go in here.
    login_group: int | None = None  # The CLI runs with this group, so that its requests pass the kill switch.
    cert_dir: str = ""
    cert_owner: tuple[int, int] | None = None
    quiet_daemon: bool = False
    logs_out: bool = False
    watches: bool = False
    watch_is_asked_for: bool = False
    fails_over: bool = False
    needs_local_listener: bool = True  # False if Tailscale's entrypoint would not take its switches for on.
    adopts_volume: bool = False  # `state_dir` is a volume that no variable names.
    why_volume_is_unused: str = ""

    @property
    def state_secret(self) -> str:
        """The Secret that we report to. Outside Kubernetes only tailscaled uses `kube_secret`."""
        return self.kube_secret if self.api_server else ""

    @property
    def is_replica(self) -> bool:
        """Whether this Pod is a replica of a ProxyGroup, whose Secrets are named as its Pods are."""
        is_numbered = re.fullmatch(r".+-[0-9]{1,4}", self.state_secret)
        return self.operator_app.startswith("k8s-operator-proxygroup") and bool(is_numbered)

    @property
    def is_operators(self) -> bool:
        """Whether the operator made this Pod. A PeerRelay's is not told so, and is known by its files."""
        return self.operator_app.startswith("k8s-operator") or bool(self.config_dir and self.state_secret)

    @property
    def has_rules(self) -> bool:
        single = self.dest_ip or self.dest_dns_name or self.target_ip or self.target_fqdn or self.cluster_traffic_ip
        return not self.userspace and bool(single or self.ingress_path or self.egress_dir or self.udp_rules)

    @property
    def needs_firewall(self) -> bool:
        return self.has_rules or bool(self.kill_switch and self.kill_switch.is_asked_for)

    @property
    def has_kill_switch(self) -> bool:
        return self.kill_switch is not None

    def config_file_problems(self, *, has_exit_node: bool) -> Iterator[str]:
        if self.kill_switch and self.kill_switch.is_asked_for and not has_exit_node:
            yield "CONTAINERBOOT_KILL_SWITCH needs an exit node. Add ExitNode to the config file."

    def for_config_file(self, *, has_exit_node: bool) -> "Settings":
        """Return these settings as they are once the config file has been read."""
        return self if has_exit_node else self._replace(kill_switch=None)

    @property
    def proxy_listeners(self) -> tuple[str, ...]:
        """Where tailscaled's SOCKS5 and HTTP proxies listen, as it was given."""
        given = {"socks5-server": self.socks5_server, "outbound-http-proxy-listen": self.http_proxy}
        return tuple(filter(None, (daemon_flag(self.daemon_args, flag) or text for flag, text in given.items())))

    @property
    def has_state_in_aws(self) -> bool:
        return (daemon_flag(self.daemon_args, "state") or "").startswith("arn:")

    @property
    def serves(self) -> bool:
        """Whether a setting says what to serve. If none does, the stored serve config is a person's."""
        return bool(self.serve_config or self.serve_rules)

    @property
    def closed_ports(self) -> tuple[int, ...]:
        """The ports of tailscaled's own listeners that peers would reach, though they were not offered to them.

        A proxy that listens on every address is offered to whoever can connect.
        """
        if not self.userspace:
            return ()
        given = {
            "socks5-server": self.socks5_server,
            "outbound-http-proxy-listen": self.http_proxy,
            "debug": str(self.debug_listener or ""),
        }
        ports = set()
        for flag, text in given.items():
            with suppress(ValueError):
                host, port = parse_endpoint(daemon_flag(self.daemon_args, flag) or text)
                if port and (host in _LOOPBACK or (flag == "debug" and host in ("::", "0.0.0.0"))):
                    ports.add(port)
        return tuple(sorted(ports))

    @property
    def daemon_directory(self) -> str:
        """Where tailscaled keeps its files, unless they are in the state Secret."""
        return daemon_flag(self.daemon_args, "statedir") or self.state_dir or "/tmp"

    @property
    def state_file(self) -> str:
        """The path of tailscaled's state, or nothing if that is in memory, in a Secret or in another store."""
        if state := daemon_flag(self.daemon_args, "state"):
            return "" if state.startswith(("mem:", "kube:", "arn:")) else state.removeprefix("tpmseal:")
        return "" if self.kube_secret or self.state_is_in_memory else f"{self.daemon_directory}/tailscaled.state"

    @property
    def daemon_log(self) -> str:
        """How to name tailscaled's log in advice that sends people to it."""
        return "tailscaled's log (set CONTAINERBOOT_DAEMON_LOG=all)" if self.quiet_daemon else "tailscaled's log"

    @property
    def follows_peers(self) -> bool:
        return bool(self.target_fqdn or self.egress_dir)

    @property
    def sends_to_peers(self) -> bool:
        return bool(self.target_ip) or self.follows_peers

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


def sink_link(tunnel: str) -> str:
    """Name the kill switch's link that leads nowhere. A link's name has 15 characters at most."""
    return "cb-closed" if tunnel == DEFAULT_TUNNEL else f"cb-{crc32(os.fsencode(tunnel)):08x}"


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
    elif settings.serves or settings.udp_rules:
        yield "serve proxy"
    if settings.egress_dir:
        yield "egress ProxyGroup replica"
    if settings.login.routes:
        yield "subnet router"


def describe_extras(settings: Settings) -> dict[str, str]:
    """Describe each of our own features that is on, by its name in `status --json`."""
    owner = " for {}:{}".format(*settings.cert_owner) if settings.cert_owner else ""
    extras = {
        "serve": " ".join(map(str, (*settings.serve_rules, *settings.udp_rules))),
        "kill_switch": str(settings.kill_switch or ""),
        "cert_dir": settings.cert_dir and f"tls.crt and tls.key in {settings.cert_dir}{owner}",
        "daemon_log": settings.quiet_daemon and "quiet",
        "logout": settings.logs_out and "at stop",
        "watch": settings.watches and "changes come from the API server",
        "failover": settings.fails_over and "a Service whose backend only a sibling reaches is withdrawn",
    }
    return {name: text for name, text in extras.items() if text}


def describe_state(settings: Settings) -> str:
    if settings.state_is_in_memory:
        return "memory"
    if settings.kube_secret:
        return f"Secret {settings.kube_secret}"
    return f"directory {settings.state_dir}" if settings.state_dir else "the place that TS_TAILSCALED_EXTRA_ARGS names"
