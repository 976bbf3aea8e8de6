"""One experiment: its own tailnet and Kubernetes namespace, and the Pods that the operator would make."""

import json
from contextlib import ExitStack, closing
from functools import cached_property

from tests.lab import parts
from tests.lab.cluster import Namespace
from tests.lab.pod import SYSCTLER, Pod
from tests.lab.tailnet import AUTH_KEY, Control
from tests.lab.traffic import PORT, Backend
from tests.lab.world import Host
from tests.support.waiting import eventually


class Lab:
    def __init__(self, world, get_cluster, env=None, node_env=None):
        """Every Pod gets the variables in `env`, and a plain node those in `node_env` too."""
        self._node_env = node_env or {}
        self.world, self._get_cluster, self.env = world, get_cluster, env or {}
        self.directory = world.directory / f"lab-{world.number()}"
        self.directory.mkdir()
        self.cleanup = ExitStack()
        self.pods, self.sources_of_logs = [], []
        self.manner = "test"  # Of its control servers.

    def close(self):
        self.cleanup.close()

    def own(self, resource):
        return self.cleanup.enter_context(closing(resource))

    @cached_property
    def control(self):
        return self.another_control()

    def another_control(self, **options):
        return self.own(Control(self.world, self.directory / "control.log", self.manner, **options))

    @cached_property
    def namespace(self):
        return Namespace(self._get_cluster(), self.directory.name)

    def host(self, name="host"):
        return self.own(Host(self.world, name))

    def pod(self, name, version=parts.NEW):
        self.pods.append(self.own(Pod(self, name, version)))
        return self.pods[-1]

    def backend(self, name="backend"):
        """A host in the cluster that answers on PORT."""
        host = self.host(name)
        self.own(Backend(host, name, [host.ipv4, host.ipv6]))
        return host

    def node(self, name="client", *flags, serves=(), version=parts.NEW, **env):
        """A plain tailscaled, with no entrypoint, that answers on PORT at its tailnet addresses and at `serves`."""
        pod = self.pod(name, version)
        pod.env |= self._node_env | env
        daemon = pod.daemon = pod.run(
            "tailscaled", "--state=mem:", "--statedir=/tmp", "--socket=/tmp/tailscaled.sock",
            prepare="mkdir /dev/net; mknod /dev/net/tun c 10 200",
        )  # fmt: skip
        eventually(lambda: daemon.prefs)
        login = [f"--login-server={self.control.url}", f"--auth-key={AUTH_KEY}", f"--hostname={name}"]
        daemon.tailscale("up", *login, "--accept-dns=false", "--accept-routes", *flags)
        addresses = [*self.control.named(name)[-1].addresses, *serves]
        for address in serves:
            pod.sh(f"ip addr add {address} dev lo")
        eventually(lambda: all(address in pod.sh("ip addr") for address in addresses))
        self.own(Backend(pod, name, addresses, PORT))
        return pod

    def sidecar(self, name="sidecar", version=parts.NEW, *, extra_args="", **env):
        """As Compose would run it: variables, an auth key, and a volume for state."""
        pod = self.pod(name, version)
        pod.state = pod.plain_volume("/var/lib/tailscale")
        pod.login_server = f"--login-server={self.control.url}"
        pod.env |= {
            "TS_AUTHKEY": AUTH_KEY,
            "TS_HOSTNAME": name,
            "TS_STATE_DIR": "/var/lib/tailscale",
            "TS_EXTRA_ARGS": f"{pod.login_server} {extra_args}",
            "TS_ENABLE_HEALTH_CHECK": "true",
            **env,
        }
        return pod

    def proxy(self, name="proxy", version=parts.NEW, *, cluster=None, sysctler=True, **env):
        """With the environment that the operator gives every proxy, and /healthz on so that tests can ask."""
        pod = self.pod(name, version).join_cluster(**(cluster or {})).use_config_file(AuthKey=AUTH_KEY)
        pod.env |= {
            "TS_USERSPACE": "false",
            "TS_DEBUG_ACME_FORCE_RENEWAL": "true",
            "TS_DEBUG_FIREWALL_MODE": "auto",
            "TS_ENABLE_HEALTH_CHECK": "true",
            **env,
        }
        if version == parts.NEW:
            pod.env["TS_EXPERIMENTAL_SERVICE_AUTO_ADVERTISEMENT"] = "false"
        if sysctler and pod.env["TS_USERSPACE"] == "false":
            pod.sh(SYSCTLER)
        return pod

    def plain_ingress(self, served, version=parts.NEW, *, verbs):
        """Its serve config is on a volume, and in the state Secret that the volume is made from."""
        directory = "/etc/tailscaled/proxy"
        env = {"TS_INTERNAL_APP": "k8s-operator-ingress-resource", "TS_SERVE_CONFIG": f"{directory}/serve-config"}
        pod = self.proxy("proxy", version, cluster={"verbs": verbs}, TS_USERSPACE="true", **env)
        pod.volume(directory).put("serve-config", served)
        pod.secret.patch({"serve-config": json.dumps(served)})
        pod.store_config()
        return pod

    def _replica(self, name, version, cluster, env):
        pod = self.proxy(
            name, version, cluster={"verbs": ("get", "patch", "update", "watch"), **(cluster or {})}, **env
        )
        pod.proxies = pod.volume("/etc/proxies")
        pod.env |= {"POD_IPS": f"{pod.ipv4},{pod.ipv6}", "TS_STATE": f"kube:{name}"}
        return pod

    def ingress_replica(self, name="ingress-0", version=parts.NEW, *, cluster=None, **env):
        group = {
            "TS_INTERNAL_APP": "k8s-operator-proxygroup-ingress",
            "TS_SERVE_CONFIG": "/etc/proxies/serve-config.json",
            "TS_INGRESS_PROXIES_CONFIG_PATH": "/etc/proxies/ingress-config.json",
            "TS_EXPERIMENTAL_CERT_SHARE": "true",
        }
        return self._replica(name, version, cluster, group | env)

    def egress_replica(self, name="egress-0", version=parts.NEW, *, cluster=None, **env):
        group = {
            "TS_INTERNAL_APP": "k8s-operator-proxygroup-egress",
            "TS_EGRESS_PROXIES_CONFIG_PATH": "/etc/proxies",
            "TS_EGRESS_SERVICES_CONFIG_PATH": "/etc/proxies/egress-services",
        }
        return self._replica(name, version, cluster, group | env)

    def logs(self, lines=40):
        for source in self.sources_of_logs:
            yield from source.logs()
        for pod in self.pods:
            for container in pod.containers[-3:]:
                tail = container.log.splitlines()[-lines:]
                earlier = [line for line in container.own_lines[-lines:] if line not in tail]
                yield f"{pod.name} {container.log_path.name}", "\n".join([*earlier, "...", *tail])
