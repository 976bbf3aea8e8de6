"""One container's surroundings, all stand-ins: what the `sandbox` fixture gives. It needs no root."""

import os
import pkgutil
import random
import shutil
import socket
import tempfile
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from tests.fakes import cli, wire
from tests.fakes.apiserver import NAMESPACE, ApiServer
from tests.fakes.entrypoint import Entrypoint, run_command
from tests.fakes.firewall import Firewall
from tests.fakes.kernel import FORWARDING, Kernel
from tests.fakes.programs import Programs
from tests.fakes.seams import marked_code, sitecustomize
from tests.fakes.serving import Listener, speak_http
from tests.fakes.tailnet import Tailnet
from tests.fakes.tailscaled import Tailscaled
from tests.lab.pod import SERVICE_ACCOUNT, Volume
from tests.lab.tailnet import AUTH_KEY

POD_IPV4, POD_IPV6 = "10.42.0.7", "fd00:42::7"


def _free_endpoint():
    """On a loopback address of its own, so that no other test takes the port before the entrypoint does."""
    with socket.create_server((f"127.{random.randint(1, 254)}.{random.randint(0, 255)}.1", 0)) as probe:
        return "{}:{}".format(*probe.getsockname())


class Sandbox:
    def __init__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="quick-"))  # Short, since sockets live in it.
        self._cleanup = ExitStack()
        self.faults, self.entrypoints = [], []
        self.kernel = Kernel(self.directory / "root")
        self.programs = self._own(Programs(self.directory / "bin", self.faults))
        self.firewall, self.tailnet = Firewall(self.programs), Tailnet()
        self.tailscaled = Tailscaled(self, wire.NEW)
        self.programs.add("tailscaled", self.tailscaled.run)
        self.programs.add("tailscale", partial(cli.run, self.tailscaled))
        self.env = {
            "PATH": self.programs.directory,
            "PYTHONPATH": Path(sitecustomize.__file__).parent,
            marked_code.VARIABLE: os.environ.get(marked_code.VARIABLE),
            "QUICK_TEST_ROOT": self.kernel.root,
            "TS_SOCKET": self.directory / "tailscaled.sock",
            "TS_LOCAL_ADDR_PORT": _free_endpoint(),
            "TS_ENABLE_HEALTH_CHECK": "true",
            "TS_ENABLE_METRICS": "true",
            "CONTAINERBOOT_DRAIN": "0s",
        }

    def _own(self, resource):
        return self._cleanup.enter_context(closing(resource))

    def close(self):
        try:
            self._cleanup.close()
            escapes = self.kernel.path("/escapes")
            self.faults += escapes.read_text().splitlines() if escapes.exists() else []
            self.faults += [each.log for each in self.entrypoints if "Traceback" in each.log]
        finally:
            shutil.rmtree(self.directory, ignore_errors=True)
        assert not self.faults, "\n".join(self.faults)

    def logs(self):
        return [(each.log_path.name, each.log[-6000:]) for each in self.entrypoints]

    def shorten(self, *timers):
        """Names from TIMERS in seams/sitecustomize.py."""
        for target in (target for name in timers for target in sitecustomize.TIMERS[name]):
            try:
                pkgutil.resolve_name(target)
            except (ImportError, AttributeError) as error:
                raise LookupError(f"{target} has moved. Correct TIMERS in {sitecustomize.__file__}") from error
        self.env["QUICK_TEST_TIMERS"] = ",".join(timers)
        return self

    def volume(self, name):
        return Volume(self.directory / name)

    def web_server(self, answer):
        """The address of a server that answers each serving.Request so."""
        server = socket.create_server(("127.0.0.1", 0))
        return "{}:{}".format(*self._own(Listener(server, speak_http(answer), self.faults)).address)

    def sidecar(self, version=wire.NEW, **env):
        """As Compose would run it: variables, an auth key, and a volume for state."""
        self.tailscaled.version, self.state = version, self.directory / "state"
        self.env |= {"TS_AUTHKEY": AUTH_KEY, "TS_HOSTNAME": "sidecar", "TS_STATE_DIR": self.state, **env}
        return self

    def join_cluster(self, name="proxy"):
        """Give it a service account, and an empty state Secret."""
        self.api = self._own(ApiServer(self.directory, name, self.faults))
        self.secret = self.api.secret
        self.secret.patch({})
        self.kernel.path(SERVICE_ACCOUNT).parent.mkdir(parents=True)
        self.account = Volume(self.kernel.path(SERVICE_ACCOUNT))
        self.account.set({"token": self.api.token, "namespace": NAMESPACE, "ca.crt": self.api.ca})
        self.env |= {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": self.api.port,
            "KUBERNETES_SERVICE_PORT_HTTPS": self.api.port,
            "TS_KUBE_SECRET": name,
            "TS_STATE_DIR": None,
            "POD_NAME": name,
            "POD_IP": POD_IPV4,
            "POD_UID": "first-uid",
        }
        return self

    def use_config_file(self, version=wire.NEW, **fields):
        self.tailscaled.version, self.config = version, self.volume("config")
        self.env["TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR"] = self.config.path
        self.config_fields = {"Version": "alpha0", "Locked": False, "ServerURL": self.tailnet.url, "AuthKey": AUTH_KEY}
        self.configure(**{"Hostname": "proxy", **fields})
        return self

    def configure(self, **fields):
        """Change the config file. None removes a field."""
        self.config_fields = {name: value for name, value in (self.config_fields | fields).items() if value is not None}
        self.config.put("cap-106.hujson", self.config_fields)

    def proxy(self, version=wire.NEW, name="proxy", **env):
        """As the operator would run it."""
        self.join_cluster(name).use_config_file(version, Hostname=name)
        for sysctl in FORWARDING.values():
            self.kernel.set_sysctl(sysctl, 1)
        self.env |= {"TS_USERSPACE": "false", "TS_DEBUG_FIREWALL_MODE": "auto", **env}
        return self

    def _replica(self, version, name, env):
        self.proxies = self.volume("proxies")
        return self.proxy(version, name, POD_IPS=f"{POD_IPV4},{POD_IPV6}", **env)

    def ingress_replica(self, version=wire.NEW, name="ingress-0", **env):
        group = {
            "TS_INTERNAL_APP": "k8s-operator-proxygroup-ingress",
            "TS_SERVE_CONFIG": self.directory / "proxies/serve-config.json",
            "TS_INGRESS_PROXIES_CONFIG_PATH": self.directory / "proxies/ingress-config.json",
            "TS_EXPERIMENTAL_CERT_SHARE": "true",
        }
        return self._replica(version, name, group | env)

    def egress_replica(self, version=wire.NEW, name="egress-0", **env):
        return self._replica(version, name, {"TS_EGRESS_PROXIES_CONFIG_PATH": self.directory / "proxies", **env})

    def environ(self, **env):
        """None removes a variable."""
        return {name: str(value) for name, value in (self.env | env).items() if value is not None}

    def run(self, **env):
        log_path = self.directory / f"entrypoint-{len(self.entrypoints)}.log"
        self.entrypoints.append(self._own(Entrypoint(self.environ(**env), log_path)))
        return self.entrypoints[-1]

    def start(self, **env):
        return self.run(**env).await_started()

    def command(self, *argv, **env):
        return run_command(self.environ(**env), *argv)
