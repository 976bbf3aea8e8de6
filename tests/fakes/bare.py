"""A tailscaled with no entrypoint, real or stand-in, behind the same calls so that the two can be compared."""

import base64
import http.client
import json
import socket
import subprocess
from contextlib import closing

from tests.lab import traffic
from tests.lab.tailnet import AUTH_KEY, map_only_peer
from tests.support.waiting import eventually

_HOST = {"Host": "local-tailscaled.sock"}
PEER_ADDRESS = "100.80.0.1"


class _Bare:
    def __init__(self, directory, own):
        self._socket, self._state, self._config = (directory / name for name in ("socket", "state", "config.json"))
        self._own = own

    def _argv(self, config):
        argv = ["tailscaled", f"--socket={self._socket}", f"--statedir={self._state}"]
        if config is None:
            return argv
        self.configure(config)
        return [*argv, f"--config={self._config}"]

    def configure(self, fields):
        self._config.write_text(json.dumps({"Version": "alpha0", "ServerURL": self.url, **fields}))

    def _connect(self):
        connection = self._own(socket.socket(socket.AF_UNIX))
        connection.settimeout(30)
        connection.connect(str(self._socket))
        return connection

    def request(self, path, method="GET", body=None):
        target = path if path.startswith("/") else f"/localapi/v0/{path}"
        return traffic.exchange(self._connect(), method, target, body and json.dumps(body), _HOST)

    def get(self, path):
        return json.loads(self.request(path).body)

    def await_state(self, state):
        eventually(lambda: self.get("status")["BackendState"] == state)

    def watch(self, mask):
        """The messages of the bus."""
        client = self._own(http.client.HTTPConnection("bus"))
        client.sock = self._connect()
        client.request("GET", f"/localapi/v0/watch-ipn-bus?mask={mask}", headers=_HOST)
        return map(json.loads, self._own(client.getresponse()))

    def stored(self):
        fields = json.loads((self._state / "tailscaled.state").read_text())
        return {key: base64.b64decode(text or "").decode() for key, text in fields.items()}


class Real(_Bare):
    def __init__(self, lab, version, backend):
        self._pod, self._control, self.url = lab.pod("node", version), lab.control, lab.control.url
        self._pod.env["TS_DEBUG_FIREWALL_MODE"] = backend
        super().__init__(self._pod.directory, lab.own)

    def start(self, config=None):
        self._container = self._pod.run(*self._argv(config), prepare="mkdir /dev/net; mknod /dev/net/tun c 10 200")
        self.wait, self.stop = self._container.wait, self._container.stop

    def run(self, *argv):
        return self._container.exec(*argv)

    def cli(self, *argv):
        return self.run("tailscale", f"--socket={self._socket}", *argv)

    @property
    def devices(self):
        return self._control.devices()

    def demand_key(self, is_demanded):
        """The lab's control server would demand it of a known node too."""
        self._control.policy(**{"AuthKey": AUTH_KEY} if is_demanded else {})

    def add_peer(self, name):
        self._control.call("delta", {"To": self.devices[0].number, "Changed": [map_only_peer(1, name, [PEER_ADDRESS])]})

    def expire(self):
        self._control.edit(self.devices[0], Expired=True)


class StandIn(_Bare):
    def __init__(self, sandbox, version, backend, cleanup):
        self._sandbox, self.url, self.devices = sandbox, sandbox.tailnet.url, sandbox.tailnet.devices
        self._env = sandbox.environ(TS_DEBUG_FIREWALL_MODE=backend)
        sandbox.tailscaled.version = version
        super().__init__(sandbox.directory, lambda resource: cleanup.enter_context(closing(resource)))
        self._cleanup = cleanup

    def start(self, config=None):
        self._process = self._cleanup.enter_context(subprocess.Popen(self._argv(config), env=self._env))
        self._cleanup.callback(self._process.kill)

    def wait(self):
        return self._process.wait(30)

    def stop(self):
        self._process.terminate()
        return self.wait()

    def run(self, *argv):
        return subprocess.run(argv, env=self._env, capture_output=True, text=True, timeout=30)

    def cli(self, *argv):
        return self.run("tailscale", f"--socket={self._socket}", *argv)

    def demand_key(self, is_demanded):
        """It always demands it of a new node, and never of a known one."""

    def add_peer(self, name):
        with self._sandbox.tailscaled.daemon.lock:
            self._sandbox.tailnet.add_peer(name).addresses = [PEER_ADDRESS]

    def expire(self):
        self.devices[0].expired = True
