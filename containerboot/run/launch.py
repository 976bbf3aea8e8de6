"""Launching tailscaled, with what the preflight has prepared."""

import os
import socket
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, NamedTuple

from containerboot.base import files, log, sockets
from containerboot.base.addresses import maybe_address
from containerboot.features.capacity.prepare import describe, prepare_for_traffic
from containerboot.features.small_mtu.detect import NO_GSO
from containerboot.kube.service_account import environ_for
from containerboot.run import late
from containerboot.settings.model import Settings
from containerboot.tailscale.argv import daemon_argv
from containerboot.tailscale.process import Daemon, DaemonLog

if TYPE_CHECKING:  # tailscaled's launch waits for every import here. run/late.py has those that only some modes need.
    from containerboot.tailscale.config_model import DaemonConfig

CONNECT_SECONDS = 0.1


class Prepared(NamedTuple):
    settings: Settings
    preflight_result: late.PreflightResult
    config: "DaemonConfig | None"  # The config file as it was at the start.
    local_listener: socket.socket | None
    health_listener: socket.socket | None
    dns_notices: Mapping[str, str]
    has_wrapper: bool

    def launch_early(self) -> Daemon | None:
        """Start tailscaled now, unless the state Secret must be seen to work first.

        A tailscaled that cannot read its Secret keeps state in memory, and with an auth key registers a second device.
        """
        server = self.settings.api_server
        if not (server and self.settings.state_secret):
            return self.launch(self.config, {})
        has_no_key = self.config and not self.config.auth_key
        if self.settings.watch_is_asked_for:  # The volume may be behind. By default a reload follows the launch.
            return None
        if not (has_no_key and maybe_address(server.host) and sockets.is_reachable(server, CONNECT_SECONDS)):
            return None
        return self.launch(self.config, environ_for(server))

    def launch(self, config: "DaemonConfig | None", environ: Mapping[str, str]) -> Daemon:
        """Start tailscaled. It reads our copy of `config`, so it loads just what we have checked."""
        runtime = prepare_for_traffic(self.settings)
        environ = {**os.environ, **runtime, **environ}
        if firewall := self.preflight_result.firewall:
            environ["TS_DEBUG_FIREWALL_MODE"] = firewall.backend.name
        elif self.preflight_result.small_mtu:
            environ.setdefault(NO_GSO, "true")
        if self.settings.cert_share:
            environ["TS_CERT_SHARE_MODE"] = self.settings.cert_share
        if self.settings.cluster_traffic_ip:
            # From v1.104, serve otherwise answers only on the tunnel. An older operator does not set it.
            environ.setdefault("TS_SERVE_ALLOW_ALL_INTERFACES", "true")
        # tailscaled logs its control server's URL whole.
        server = config.plain.decode() if config else self.settings.login.flags.get("login-server", "")
        needs_filter = self.settings.quiet_daemon or log.without_passwords(server) != server
        with ExitStack() as on_failure:  # A launch that lacks a pid is tried again and again.
            copy = on_failure.enter_context(closing(files.MemoryFile(config.plain))) if config else None
            argv = daemon_argv(self.settings, copy.path if copy else "")
            output = DaemonLog(is_quiet=self.settings.quiet_daemon) if needs_filter else None
            started = Daemon(argv, environ, copy, output)
            started.runtime = describe(runtime)
            on_failure.pop_all()
        log.debug(f"Started {' '.join(argv)}")
        return started
