"""A real cluster of one node: the lab's API server, the controllers, the scheduler, a kubelet, kube-proxy and DNS."""

import json
from contextlib import closing, contextmanager
from pathlib import Path

import yaml

from tests.engines import registry, tools
from tests.engines.machine import Machine
from tests.lab import parts
from tests.lab.cluster import Cluster
from tests.lab.container import CONTROL
from tests.lab.lab import Lab
from tests.lab.world import World, end
from tests.support.waiting import eventually

POD_RANGE = "10.244.0.0/24"
_CONTAINERD = """
version = 3
disabled_plugins = ["io.containerd.internal.v1.opt"]  # It would write to the machine's /opt.
[plugins."io.containerd.cri.v1.images"]
pinned_images = {{sandbox = "docker.io/{pause}"}}
registry = {{config_path = "/etc/registries"}}
[plugins."io.containerd.cri.v1.runtime"]
restrict_oom_score_adj = true  # No Pod asks to outlive the machine's own processes when memory runs out.
cni = {{bin_dirs = ["{plugins}"], conf_dir = "/etc/lab-cni"}}
"""
_COREDNS = """
.:53 {{
    bind {address}
    log
    kubernetes cluster.local {{
        kubeconfig {kubeconfig} lab
    }}
}}
"""
_DISKS = ("nodefs.available", "nodefs.inodesFree", "imagefs.available", "imagefs.inodesFree")


@contextmanager
def lab_for_a_node():
    parts.system_tools()
    with (
        closing(World()) as world,
        closing(Cluster(world, has_node=True)) as cluster,
        closing(Lab(world, lambda: cluster)) as lab,
    ):
        yield lab


def until(condition, seconds=300):
    """A kubelet takes over a minute to update a volume, and some changes need it to do so twice."""
    return eventually(condition, seconds, 1)


class Kubernetes:
    def __init__(self, lab, ca=None):
        self.lab, self.cluster, self.machine = lab, lab.namespace.cluster, Machine(lab, ca)
        self._kubeconfig = lab.namespace.kubeconfig(namespace="default")
        self.machine.env |= {"KUBECONFIG": str(self._kubeconfig)}
        lab.own(registry.Registry(lab.world))
        self._start_controllers()
        self._start_runtime()
        self._start_node()
        until(lambda: self.kubectl("wait", "--for=condition=Ready", "node/node", "--timeout=0"), 120)
        until(lambda: self.kubectl("get", "serviceaccount", "default"), 120)
        until(lambda: self.machine.run("iptables", "-t", "nat", "-S", "KUBE-SERVICES"), 120)

    def _start_controllers(self):
        common = [f"--kubeconfig={self._kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        accounts = [
            f"--root-ca-file={self.cluster.ca}",
            f"--service-account-private-key-file={self.cluster.accounts_key}",
        ]
        for name, *flags in (
            ("kube-controller-manager", *accounts, "--flex-volume-plugin-dir=/run/volume-plugins"),
            ("kube-scheduler",),
        ):
            process = self.lab.world.spawn(
                [tools.conda() / name, *common, *flags], self.machine.directory / f"{name}.log"
            )
            self.lab.cleanup.callback(end, process)

    def _start_runtime(self):
        machine = self.machine
        bridge = {"type": "bridge", "isDefaultGateway": True, "hairpinMode": True, "ipMasq": True}
        bridge["ipam"] = {"type": "host-local", "subnet": POD_RANGE}
        machine.write("/etc/lab-cni/lab.conflist", {"cniVersion": "1.0.0", "name": "lab", "plugins": [bridge]})
        machine.write("/etc/registries/_default/hosts.toml", f'server = "http://{registry.ADDRESS}"\n')
        config = _CONTAINERD.format(pause=registry.OTHERS["pause"], plugins=tools.debian() / "usr/lib/cni")
        machine.daemon("containerd", "--config", machine.write("/run/containerd.toml", config))
        eventually(machine.path("/run/containerd/containerd.sock").exists)

    def _start_node(self):
        machine, kubeconfig = self.machine, f"--kubeconfig={self._kubeconfig}"
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "authentication": {"x509": {"clientCAFile": str(self.cluster.ca)}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "clusterDNS": [machine.ipv4],
            "clusterDomain": "cluster.local",
            "cgroupDriver": "cgroupfs",
            "failCgroupV1": False,
            "failSwapOn": False,
            "volumePluginDir": "/run/volume-plugins",  # The default is in the machine's /usr.
            "protectKernelDefaults": True,  # Fail, rather than write, on a sysctl that the guards do not know.
            "oomScoreAdj": 0,
            # The disk and the memory that it measures are the machine's.
            "evictionHard": dict.fromkeys(("memory.available", *_DISKS), "0%"),
            "imageGCHighThresholdPercent": 100,
        }
        config = machine.write("/run/kubelet.yaml", kubelet)
        machine.daemon("kubelet", f"--config={config}", kubeconfig, f"--node-ip={machine.ipv4}")
        # Zero leaves conntrack alone: the size of its table is the whole machine's.
        conntrack = ("max-per-core", "min", "tcp-timeout-established", "tcp-timeout-close-wait")
        flags = [f"--cluster-cidr={POD_RANGE}", "--oom-score-adj=0", *(f"--conntrack-{each}=0" for each in conntrack)]
        machine.daemon("kube-proxy", kubeconfig, *flags)
        zones = _COREDNS.format(address=machine.ipv4, kubeconfig=self._kubeconfig)
        machine.daemon("coredns", "-conf", machine.write("/run/Corefile", zones))

    def kubectl(self, *argv, **options):
        return self.machine.run("kubectl", *argv, **options)

    def apply(self, *documents, namespace=None):
        where = [f"--namespace={namespace}"] if namespace else []
        return self.kubectl("apply", "--server-side", *where, "-f", "-", stdin=yaml.safe_dump_all(documents))

    def get(self, *argv):
        return json.loads(self.kubectl("get", "--output=json", *argv).stdout)

    def shell(self, script, **options):
        """As a person at a workstation, who has kubectl, jq and containerbootctl."""
        path = f"{self.machine.env['PATH']}:{Path(CONTROL).parent}"
        return self.machine.run("bash", "-ec", f"cd; set -o pipefail\n{script}", env={"PATH": path}, **options)

    def operator_documents(self):
        """Its own manifest, with the lab's login server."""
        documents = list(filter(None, yaml.safe_load_all(parts.operator_manifest(parts.NEW).read_text())))
        for document in documents:
            if document["kind"] == "Secret":
                document["stringData"] = {"client_id": "lab", "client_secret": "lab"}
            if document["kind"] == "Deployment":
                for variable in document["spec"]["template"]["spec"]["containers"][0]["env"]:
                    if variable["name"] == "OPERATOR_LOGIN_SERVER":
                        variable["value"] = self.lab.control.url
        return documents

    def install_operator(self):
        self.apply(*self.operator_documents())
        until(lambda: "Startup complete" in self.kubectl("logs", "-n", "tailscale", "deployment/operator").stdout)
