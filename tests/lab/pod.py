"""A Pod, or a Docker network: it outlives its containers."""

import json
import shutil
import uuid
from pathlib import Path

from tests.lab import parts
from tests.lab.cluster import Secret
from tests.lab.container import OURS, Container
from tests.lab.world import BRIDGE4, Host

SERVICE_ACCOUNT = "/run/secrets/kubernetes.io/serviceaccount"
ALL_VERBS = ("get", "update", "patch", "create")
SYSCTLER = (
    "sysctl -w net.ipv4.ip_forward=1"
    " && if sysctl net.ipv6.conf.all.forwarding; then sysctl -w net.ipv6.conf.all.forwarding=1; fi"
)


class Volume:
    """A directory that is updated as the kubelet does it: new files elsewhere, then one rename of `..data`."""

    def __init__(self, path):
        self.path = path
        path.mkdir()
        self._generation = 0
        self.files = {}
        self.set({})

    def stage(self, files):
        """Write the files, and return the function that swaps them in."""
        self._generation += 1
        fresh, stale = self.path / f"..{self._generation}", self.path / f"..{self._generation - 1}"
        fresh.mkdir()
        for name, content in files.items():
            text = content if isinstance(content, str | bytes) else json.dumps(content)
            (fresh / name).write_bytes(text.encode() if isinstance(text, str) else text)

        def swap():
            (self.path / "..next").symlink_to(fresh.name)
            (self.path / "..next").rename(self.path / "..data")
            for name in files.keys() - self.files.keys():
                (self.path / name).symlink_to(f"..data/{name}")
            for name in self.files.keys() - files.keys():
                (self.path / name).unlink()
            shutil.rmtree(stale, ignore_errors=True)
            self.files = dict(files)

        return swap

    def set(self, files):
        self.stage(files)()

    def put(self, name, content):
        self.set(self.files | {name: content})


class Pod(Host):
    def __init__(self, lab, name, version):
        super().__init__(lab.world, name)
        self.lab, self.version = lab, version
        self.directory = lab.directory / f"{name}-{lab.world.number()}"
        self.programs = self.directory / "bin"
        self.programs.mkdir(parents=True)
        self.hosts = self.directory / "hosts"
        self.hosts.write_text(f"127.0.0.1 localhost\n{BRIDGE4} kubernetes.default.svc\n")
        self.mounts, self.containers = {}, []
        self.env = {
            "PATH": f"{self.programs}:{Path(OURS).parent}:{parts.tailscale(version)}:{lab.world.path}",
            "TS_NO_LOGS_NO_SUPPORT": "true",
            **lab.env,
        }

    @property
    def upstream(self):
        """Tailscale's Go entrypoint."""
        return parts.tailscale(self.version) / "containerboot"

    @property
    def device(self):
        return self.lab.control.device(self.name)

    def volume(self, target):
        volume = Volume(self.directory / f"volume-{self.world.number()}")
        self.mounts[target] = volume.path
        return volume

    def plain_volume(self, target):
        path = self.mounts[target] = self.directory / f"volume-{self.world.number()}"
        path.mkdir()
        return path

    def name_host(self, name, *addresses):
        """As Docker's DNS would. A running container sees it too."""
        kept = [line for line in self.hosts.read_text().splitlines() if line.split()[1] != name]
        self.hosts.write_text("".join(f"{line}\n" for line in (*kept, *(f"{each} {name}" for each in addresses))))

    def shim(self, name, script):
        """Put a script ahead of a real program, for a fault that the real one cannot show on demand."""
        (self.programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.programs / name).chmod(0o755)

    def join_cluster(self, *, verbs=ALL_VERBS, secret=(), events=False):
        """Give it a service account, and a state Secret with these fields unless `secret` is None."""
        namespace, account = self.lab.namespace, f"account-{self.world.number()}"
        namespace.create("serviceaccounts", account)
        rules = [{"apiGroups": [""], "resources": ["secrets"], "verbs": list(verbs)}]
        if events:
            rules.append({"apiGroups": [""], "resources": ["events"], "verbs": ["create"]})
        self._role = namespace.grant(account, rules)
        self.account = account
        self.account_volume = self.volume(SERVICE_ACCOUNT)
        self.account_volume.set(namespace.account_files(account))
        self.secret = Secret(namespace, self.name)
        if secret is not None:
            self.secret.create(dict(secret))
        self.env |= {
            "KUBERNETES_SERVICE_HOST": BRIDGE4,
            "KUBERNETES_SERVICE_PORT": "443",
            "KUBERNETES_SERVICE_PORT_HTTPS": "443",
            "TS_KUBE_SECRET": self.name,
            "POD_NAME": self.name,
            "POD_IP": self.ipv4,
            "POD_UID": str(uuid.uuid4()),
        }
        return self

    def allow(self, *verbs, names=()):
        """Change what its Role grants on Secrets: on those of these names, or else on all."""
        rules = [{"apiGroups": [""], "resources": ["secrets"], "verbs": verbs, "resourceNames": names}]
        self.lab.namespace.cluster.call("PATCH", self._role, {"rules": rules})

    def use_config_file(self, **fields):
        self.config = self.volume(f"/etc/tsconfig/{self.name}")
        self.env["TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR"] = f"/etc/tsconfig/{self.name}"
        self.config_fields = {"Version": "alpha0", "Locked": False, "ServerURL": self.lab.control.url}
        self.configure(Hostname=self.name, acceptDNS=False, **fields)
        return self

    def configure(self, **fields):
        """Change the config file. None removes a field."""
        self.config_fields = {name: value for name, value in (self.config_fields | fields).items() if value is not None}
        self.config.put("cap-106.hujson", self.config_fields)

    def store_config(self):
        """Put the config file in the state Secret, where the operator keeps that of a proxy in no group."""
        self.secret.patch({"cap-106.hujson": json.dumps(self.config_fields)})

    def run(self, *command, env=None, **options):
        """Start a container, with our entrypoint unless a command is given. None in `env` removes a variable."""
        merged = {name: str(value) for name, value in (self.env | (env or {})).items() if value is not None}
        container = Container(self, command or [OURS], merged, mounts=self.mounts, **options)
        self.containers.append(container)
        return container

    def start(self, *command, **options):
        return self.run(*command, **options).await_started()

    def api_outage(self, **options):
        return self.world.outage(443, source=self, **options)

    def rules(self):
        """Our rules in both backends, with no counters, as the kernel prints them."""
        legacy = self.sh("iptables-legacy-save; ip6tables-legacy-save").splitlines()
        nft = self.sh("nft --stateless list table inet containerboot", check=False).splitlines()
        nft_rules = [line.strip() for line in nft if line.startswith("\t\t") and " hook " not in line]
        return [line for line in legacy if line.startswith("-A") and "CB-" in line] + nft_rules

    def mentions(self, address):
        return any(
            address in rule.replace("/", " ").split() or f"{address}:" in rule or f"[{address}]" in rule
            for rule in self.rules()
        )

    def close(self):
        for container in self.containers:
            container.kill()
        super().close()
