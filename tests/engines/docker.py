"""A real Docker engine, and a Compose file of examples/ on it."""

import json
import signal

import psutil
import yaml

from tests.engines import registry, tools
from tests.engines.machine import Machine
from tests.lab import parts
from tests.lab.tailnet import AUTH_KEY
from tests.support.waiting import eventually

EXAMPLES = parts.CHECKOUT / "examples"
# The opt plugin would write to the machine's /opt.
_CONTAINERD = 'version = 3\ndisabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.grpc.v1.cri"]\n'


class Docker:
    def __init__(self, lab, ca=None):
        self.lab, self.machine = lab, Machine(lab, ca)
        plugins = self.machine.directory / ".docker/cli-plugins"
        plugins.mkdir(parents=True)
        (plugins / "docker-compose").symlink_to(tools.conda() / "docker-compose")
        self.machine.daemon("containerd", "--config", self.machine.write("/run/containerd.toml", _CONTAINERD))
        eventually(self.machine.path("/run/containerd/containerd.sock").exists)
        self._start()
        lab.own(registry.Registry(lab.world))

    def __call__(self, *argv, **options):
        return self.machine.run("docker", *argv, **options)

    def _start(self):
        flags = ["--containerd=/run/containerd/containerd.sock", f"--insecure-registry={registry.ADDRESS}"]
        self._dockerd = self.machine.daemon("dockerd", *flags)
        eventually(lambda: self("info"), 90, 0.2)

    def restart(self):
        """As `systemctl restart docker` does."""
        (dockerd,) = psutil.Process(self._dockerd.pid).children()
        dockerd.send_signal(signal.SIGTERM)
        self._dockerd.wait(60)
        self._start()

    def pull(self, name):
        self("pull", registry.in_registry(name))
        self("tag", registry.in_registry(name), name)


class Project:
    """The file as it is. A second one names the lab's login server, and holds what a test changes."""

    def __init__(self, docker, name, **variables):
        self.docker, self._path, url = docker, EXAMPLES / name, docker.lab.control.url
        self._variables = {"TS_AUTHKEY": AUTH_KEY, "HEADSCALE_URL": url, **variables}
        self.services = yaml.safe_load(self._path.read_text())["services"]
        for image in {service["image"] for service in self.services.values()}:
            docker.pull(image)
        self._changes = {name: {} for name in self.services}
        self._changes["tailscale"]["environment"] = {}
        self._volumes = {}
        arguments = self.services["tailscale"]["environment"].get("TS_EXTRA_ARGS", "")
        if "--login-server" not in arguments:
            self.set_variables(TS_EXTRA_ARGS=f"{arguments} --login-server={url}")

    def set_variables(self, **variables):
        self._changes["tailscale"]["environment"] |= variables

    def change(self, service, **fields):
        self._changes[service] |= fields

    def add_volume(self, name):
        self._volumes[name] = None

    def __call__(self, *argv, **options):
        changes = self.docker.machine.write("/run/changes.yaml", {"services": self._changes, "volumes": self._volumes})
        files = ["--project-name=example", f"--file={self._path}", f"--file={changes}"]
        return self.docker("compose", *files, *argv, env=self._variables, **options)

    def inspect(self, service):
        return json.loads(self.docker("inspect", f"example-{service}-1").stdout)[0]

    def log(self, service):
        done = self.docker("logs", f"example-{service}-1")
        return done.stdout + done.stderr

    def control(self, *argv, **options):
        return self.docker("exec", "example-tailscale-1", "containerbootctl", *argv, **options)

    def await_ready(self):
        eventually(lambda: self.control("health", "--ready", "--wait=30s"), 90, 0.5)


def assert_lasts(project, carries, approve=lambda device: None):
    """`carries` is given the device, and must come true after each thing that happens to a project."""
    control, name = project.docker.lab.control, project.services["tailscale"]["environment"]["TS_HOSTNAME"]

    def change_a_variable():
        project.set_variables(CONTAINERBOOT_LOG_LEVEL="debug")
        project("up", "--detach")
        eventually(lambda: "debug: " in project.log("tailscale"))

    project("up", "--detach")
    approve(device := control.device(name))
    for event in (
        lambda: project.control("check"),
        lambda: project("restart", "tailscale"),
        change_a_variable,
        lambda: (project("down"), project("up", "--detach")),
        project.docker.restart,
    ):
        event()
        project.await_ready()
        eventually(lambda: carries(device), 60, 0.5)
        assert [
            line for line in project.log("tailscale").splitlines() if "boot: " in line and "warning: " in line
        ] == []
    eventually(lambda: project.inspect("tailscale")["State"]["Health"]["Status"] == "healthy", 60, 1)
    assert [each.id for each in control.named(name)] == [device.id]
