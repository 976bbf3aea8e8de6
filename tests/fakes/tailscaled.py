"""The stand-in `tailscaled` program: its command line, its socket, and the faults of a process."""

import os
import signal
import threading
from functools import partial
from pathlib import Path

from tests.fakes import localapi, state
from tests.fakes.daemon import Daemon
from tests.fakes.programs import Failed
from tests.fakes.serving import Listener, listen_unix, speak_http

_FLAGS = {"socket", "state", "statedir", "tun", "config", "debug", "socks5-server", "outbound-http-proxy-listen"}
_STEP_SECONDS = 0.02


class Tailscaled:
    def __init__(self, sandbox, version):
        self._sandbox, self.version = sandbox, version
        self.daemon = self.call = None  # Of the newest start.
        self.starts = 0
        self.requests = []  # Each LocalAPI call, as "METHOD path".
        self.before_start = lambda: None  # It may raise Failed.
        self.ignores_sigterm = False
        self.failing_writes = 0  # For the next start.
        self.bare_starts = 0  # How many of the next starts give the tunnel no address.
        self.prefs_at_sigterm = None
        self._frozen = None
        self._one_at_a_time = threading.Lock()

    @property
    def is_running(self):
        return self.call is not None and not self.call.has_ended

    @property
    def prefs(self):
        return self.daemon.prefs

    @property
    def advertised(self):
        return sorted(self.prefs["AdvertiseServices"] or [])

    @property
    def serve_config(self):
        return self.daemon.serve_config or {}

    def kill(self):
        assert self.is_running
        os.kill(self.call.pid, signal.SIGKILL)

    def exit(self, status):
        self.call.exit(status)

    def freeze(self):
        """As SIGSTOP does: until it is killed, it takes connections and answers nothing."""
        self._frozen = self.daemon

    def run(self, call):
        flags = {name: value for name, _, value in (word.lstrip("-").partition("=") for word in call.arguments)}
        if unknown := flags.keys() - _FLAGS:
            raise Failed(f"flag provided but not defined: -{min(unknown)}", 2)
        with self._one_at_a_time:
            self.before_start()
            read_config = partial(call.read_file, flags["config"]) if "config" in flags else None
            try:
                daemon = Daemon(self.version, self._sandbox.tailnet, self._store(flags), read_config)
            except (OSError, ValueError) as error:
                raise Failed(f"error reading config file: {error}") from None
            daemon.failing_writes, self.failing_writes = self.failing_writes, 0
            daemon.step()
            self.daemon, self.call, self.starts = daemon, call, self.starts + 1
            self._live(daemon, call, flags)

    def _store(self, flags):
        where = flags.get("state", "")
        if where.startswith("kube:"):
            assert where == f"kube:{self._sandbox.api.secret_name}"
            return state.InSecret(self._sandbox.api)
        return state.InMemory() if where.startswith("mem:") else state.InDirectory(flags["statedir"])

    def _live(self, daemon, call, flags):
        ended, sandbox = threading.Event(), self._sandbox
        tunnel = flags.get("tun", "tailscale0")
        if has_tunnel := tunnel != "userspace-networking":
            sandbox.kernel.add_link(tunnel)
            if self.bare_starts:
                self.bare_starts -= 1
                sandbox.kernel.leave_bare(tunnel)
            sandbox.kernel.set_routing_rules(present=True)
            sandbox.firewall.add_tailscaled_rules(call.env.get("TS_DEBUG_FIREWALL_MODE"), tunnel)

        def answer(request):
            self.requests.append(f"{request.method} {request.path.removeprefix('/localapi/v0/')}")
            if self._frozen is daemon:
                ended.wait()
            if call.has_ended:
                raise ConnectionResetError
            return localapi.answer(daemon, request)

        def follow_control():
            while not ended.wait(_STEP_SECONDS):
                with daemon.lock:
                    daemon.step()

        listener = Listener(listen_unix(Path(flags["socket"])), speak_http(answer), sandbox.faults)
        threading.Thread(target=follow_control, daemon=True).start()
        try:
            call.await_sigterm()
            self.prefs_at_sigterm = daemon.prefs
            while self.ignores_sigterm or self._frozen is daemon:
                call.await_sigterm()
            sandbox.kernel.set_routing_rules(present=False)
        finally:
            ended.set()
            listener.close()
            daemon.end_watches()
            if has_tunnel:
                sandbox.kernel.remove_link(tunnel)
