"""Building and running the real Dockerfile with podman, with no image registry."""

import os
import ssl
import subprocess
from functools import cache

from tests.lab import parts

IMAGE, BASE, GO_BASE = "localhost/containerboot:lab", "localhost/lab-debian", "localhost/lab-go"
LIMITS = ["--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"]
_SLIM = [f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "info", "locale", "man")]


def podman(*arguments):
    storage = [f"--root={parts.CACHE / 'podman'}", "--runroot=/run/containerboot-lab-podman"]
    return [
        "podman",
        *storage,
        "--runtime=runc",
        "--cgroup-manager=cgroupfs",
        "--events-backend=none",
        *map(str, arguments),
    ]


def _exists(name):
    return subprocess.run(podman("image", "exists", name)).returncode == 0


def _make_bases():
    if not _exists(BASE):
        archive = parts.CACHE / "debian.tar"
        parts.step("Making a Debian base", ["mmdebstrap", "--variant=minbase", *_SLIM, "bookworm", archive])
        parts.step(
            "Importing it", podman("import", f"--change=ENV=PATH=/usr/local/bin:{parts.SYSTEM_PATH}", archive, BASE)
        )
        go_path = f"--change=ENV=PATH=/usr/local/go/bin:{parts.SYSTEM_PATH}"
        parts.step(
            "Making a Go base", podman("import", go_path, "--change=ENV=SSL_CERT_FILE=/run/ca.crt", archive, GO_BASE)
        )
        archive.unlink()


@cache
def build():
    """Every stage runs. The machine lends its Go toolchain, Go caches and trusted certificates to the build alone."""
    parts.system_tools(parts.IMAGE_PACKAGES)
    _make_bases()
    go_env = subprocess.run([parts.go(), "env", "GOROOT", "GOMODCACHE", "GOCACHE"], capture_output=True, text=True)
    goroot, modules, built = go_env.stdout.split()
    pip_config = parts.CACHE / "pip.conf"
    pip_config.write_text("[global]\ncert = /run/ca.crt\n")
    lent = {
        "/usr/local/go": goroot,
        "/root/go/pkg/mod": modules,
        "/root/.cache/go-build": built,
        "/run/ca.crt": ssl.get_default_verify_paths().cafile,
        "/etc/pip.conf": pip_config,
    }
    volumes = [f"--volume={os.path.realpath(source)}:{target}" for target, source in lent.items()]
    bases = [f"--build-arg=BASE_IMAGE={BASE}", f"--build-arg=GO_IMAGE={GO_BASE}", "--pull=never"]
    options = ["--layers", "--network=host", *LIMITS, *volumes, *bases, f"--tag={IMAGE}"]
    parts.step("Building the image (minutes, once)", podman("build", *options, parts.CHECKOUT))
    return IMAGE


def size_bytes(name):
    return int(
        subprocess.run(podman("image", "inspect", "--format={{.Size}}", name), capture_output=True, check=True).stdout
    )


class ImageContainer:
    """The image, run in a lab host's network."""

    def __init__(self, host, *command, env=None, options=()):
        self.name = f"lab-{os.getpid()}-{host.world.number()}"
        # With --network=host, both `run` and `exec` get the network of their caller.
        self._enter = ["nsenter", f"--net={host.namespace_path}"]
        self.log_path = host.world.directory / f"{self.name}.log"
        variables = [
            f"--env={name}={value}" for name, value in {"TS_NO_LOGS_NO_SUPPORT": "true", **(env or {})}.items()
        ]
        run = podman("run", f"--name={self.name}", "--network=host", *LIMITS, *variables, *options, build(), *command)
        with open(self.log_path, "wb") as log:
            self.process = subprocess.Popen([*self._enter, *run], stdout=log, stderr=log)

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def exec(self, *command):
        return subprocess.run(
            [*self._enter, *podman("exec", self.name, *command)], capture_output=True, text=True, timeout=60
        )

    def stop(self):
        subprocess.run(podman("stop", self.name), capture_output=True, check=True)
        return self.process.wait(30)

    def close(self):
        subprocess.run(podman("rm", "--force", "--time=0", self.name), capture_output=True)
        self.process.wait(30)
