"""All that comes before tailscaled: check everything, and only then prepare the host."""

import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from containerboot.base import files, host, log, sockets
from containerboot.base.addresses import family
from containerboot.base.errors import Fatal, Refused
from containerboot.forward.sysctls import forwarding_needs
from containerboot.run.inputs import choose_daemon_config, inline_serve_config, read_daemon_config
from containerboot.settings import load as inputs
from containerboot.settings.model import Settings
from containerboot.tailscale import process as daemon
from containerboot.tailscale.argv import daemon_argv

if TYPE_CHECKING:
    from containerboot.forward.choice import Firewall
    from containerboot.tailscale.config_model import DaemonConfig


class Prepared(NamedTuple):
    settings: Settings
    capability: int  # 0 in modes that have no use for it.
    config_path: str
    config: "DaemonConfig | None"
    firewall: "Firewall | None"
    local_listener: socket.socket | None
    health_listener: socket.socket | None

    def launch(
        self, config: "DaemonConfig | None", environ: Mapping[str, str], *, from_copy: bool = False
    ) -> daemon.Daemon:
        """Start tailscaled. It gets a copy of `config` when the file is one that it could not read."""
        environ = {**os.environ, **environ}
        if self.firewall:
            environ["TS_DEBUG_FIREWALL_MODE"] = self.firewall.backend.name
        if self.settings.cert_share:
            environ["TS_CERT_SHARE_MODE"] = self.settings.cert_share
        copy = files.MemoryFile(config.plain) if config and (from_copy or not config.daemon_can_read) else None
        argv = daemon_argv(self.settings, copy.path if copy else self.config_path)
        started = daemon.Daemon(argv, environ, copy)
        log.debug(f"Started {' '.join(argv)}")
        return started


@contextmanager
def collect(problems: list[str], prefix: str = "") -> Iterator[None]:
    """Note a refusal and carry on: each further attempt costs the user a rollout."""
    try:
        yield
    except (Refused, Fatal) as error:
        problems += [f"{prefix}{reason}" for reason in error.args]


def prepare(settings: Settings) -> Prepared:
    if missing := list(missing_programs()):
        raise Fatal(*missing)
    problems = list(path_problems(settings))
    for problem in inputs.credential_problems(settings):
        # With TS_AUTH_ONCE people delete the key's file after the first login.
        (log.warning if settings.login.once else problems.append)(problem)

    if settings.serve_config_is_inline:
        with collect(problems):
            inline_serve_config(settings)
    capability, config_path, config = 0, "", None
    with collect(problems):
        if settings.config_dir or settings.state_secret:
            capability = daemon.capability_version()
        if settings.config_dir:
            config_path = choose_daemon_config(settings, capability)
            config = read_daemon_config(config_path)

    listeners = {}
    for name, endpoint in (
        ("TS_LOCAL_ADDR_PORT", settings.local_listener),
        ("TS_HEALTHCHECK_ADDR_PORT", settings.health_listener),
    ):
        if endpoint:
            with collect(problems, f"{name}={endpoint} cannot be used: "):
                listeners[name] = sockets.listen_tcp(endpoint)

    firewall = None if settings.userspace else _check_kernel(settings, problems)
    if not problems and not settings.userspace:
        with collect(problems):
            host.ensure_tun()
            for needed in forwarding_needs(settings):
                host.enable_forwarding(needed)
    if problems:
        raise Fatal(*problems)
    local, health = listeners.get("TS_LOCAL_ADDR_PORT"), listeners.get("TS_HEALTHCHECK_ADDR_PORT")
    return Prepared(settings, capability, config_path, config, firewall, local, health)


def missing_programs() -> Iterator[str]:
    if missing := [name for name in ("tailscaled", "tailscale") if not host.find_program(name)]:
        yield f"{' and '.join(missing)} cannot be found on PATH. Install Tailscale, or use our image."


def path_problems(settings: Settings) -> Iterator[str]:
    user = f"user {os.geteuid()} cannot write"
    directory = os.path.dirname(settings.socket) or "."
    if not files.can_write_in(directory):
        yield f"TS_SOCKET={settings.socket} cannot be made: {user} in {directory}. Mount a tmpfs there, or change it."
    if settings.state_dir and not settings.kube_secret and not files.can_write_in(settings.state_dir):
        yield f"TS_STATE_DIR={settings.state_dir} cannot hold state: {user} there. Mount a volume that this user owns."


def _check_kernel(settings: Settings, problems: list[str]) -> "Firewall | None":
    from containerboot.forward.choice import choose_firewall

    with collect(problems):
        host.check_tun()
    for needed, reason in forwarding_needs(settings).items():
        with collect(problems, f"IPv{needed} forwarding is needed for {reason}, but "):
            host.check_forwarding(needed)
    if settings.dest_ip and family(settings.dest_ip) == 6:
        log.warning("TS_DEST_IP is IPv6, so clients reach it through this node's IPv6 address only.")
    with collect(problems):
        host.check_net_admin()
        try:
            firewall = choose_firewall(settings)
        except Refused as error:
            if settings.has_rules:
                raise
            log.warning(str(error))  # A plain node runs without one, as it does under Tailscale's entrypoint.
        else:
            log.info(f"Firewall backend: {firewall.backend.name}, since {firewall.why}")
            return firewall
    return None
