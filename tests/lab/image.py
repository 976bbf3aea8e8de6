"""Building and running the real Dockerfile with podman, with no image registry."""

import json
import os
import re
import shutil
import ssl
import subprocess
from functools import cache

from containerboot import __version__
from tests.lab import parts

SUITE = "trixie"
IMAGE, BASE, GO_BASE = "localhost/containerboot:lab", f"localhost/lab-debian:{SUITE}", f"localhost/lab-go:{SUITE}"
COMMIT = "0123456789abcdef0123456789abcdef01234567"  # The real one would make each commit a new build.
LIMITS = ["--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"]
# Podman's own format has no HEALTHCHECK.
BUILD = ["build", "--format=docker", "--layers", "--network=host", "--pull=never", *LIMITS]
# As in Debian's slim image.
SLIM = [f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "info", "locale", "man")]
SLIM.append("--dpkgopt=path-include=/usr/share/doc/*/copyright")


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


def make_bases():
    parts.system_tools(parts.IMAGE_PACKAGES)
    if not _exists(BASE):
        archive = parts.CACHE / "debian.tar"
        parts.step("Making a Debian base", ["mmdebstrap", "--variant=minbase", *SLIM, SUITE, archive])
        parts.step(
            "Importing it", podman("import", f"--change=ENV=PATH=/usr/local/bin:{parts.SYSTEM_PATH}", archive, BASE)
        )
        go_path = f"--change=ENV=PATH=/usr/local/go/bin:{parts.SYSTEM_PATH}"
        parts.step(
            "Making a Go base", podman("import", go_path, "--change=ENV=SSL_CERT_FILE=/run/ca.crt", archive, GO_BASE)
        )
        archive.unlink()


def lent_volumes():
    """The machine lends its Go toolchain, Go caches and trusted certificates to a build alone."""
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
    return [f"--volume={os.path.realpath(source)}:{target}" for target, source in lent.items()]


@cache
def build():
    """Every stage runs."""
    make_bases()
    options = [*lent_volumes(), f"--build-arg=BASE_IMAGE={BASE}", f"--build-arg=GO_IMAGE={GO_BASE}", f"--tag={IMAGE}"]
    options += [f"--build-arg=VERSION={__version__}", f"--build-arg=COMMIT={COMMIT}"]
    parts.step("Building the image (minutes, once)", podman(*BUILD, *options, parts.CHECKOUT))
    return IMAGE


def files():
    """A directory that holds the image's files."""
    directory = parts.CACHE / "image-files"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    name = subprocess.run(podman("create", build()), capture_output=True, text=True, check=True).stdout.strip()
    try:
        archive = subprocess.run(podman("export", name), capture_output=True, check=True).stdout
    finally:
        subprocess.run(podman("rm", name), capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
    return directory


def inspect(name):
    return json.loads(subprocess.run(podman("image", "inspect", name), capture_output=True, check=True).stdout)[0]


def size_bytes(name):
    return inspect(name)["Size"]


class ImageContainer:
    """The image, run in a lab host's network."""

    def __init__(self, host, *command, env=None, options=(), image=None):
        self.name = f"lab-{os.getpid()}-{host.world.number()}"
        # With --network=host, both `run` and `exec` get the network of their caller.
        self._enter = ["nsenter", f"--net={host.namespace_path}"]
        self.log_path = host.world.directory / f"{self.name}.log"
        variables = [
            f"--env={name}={value}" for name, value in {"TS_NO_LOGS_NO_SUPPORT": "true", **(env or {})}.items()
        ]
        run = podman("run", f"--name={self.name}", "--network=host", *LIMITS, *variables, *options, image or build())
        with open(self.log_path, "wb") as log:
            self.process = subprocess.Popen([*self._enter, *run, *command], stdout=log, stderr=log)

    @property
    def log(self):
        """Without podman's complaint that it has no systemd to time the HEALTHCHECK."""
        return re.sub(r"(?m)^time=.* healthchecks: .*\n", "", self.log_path.read_text(errors="replace"))

    def exec(self, *command):
        return subprocess.run(
            [*self._enter, *podman("exec", self.name, *command)], capture_output=True, text=True, timeout=60
        )

    def is_healthy(self):
        """Run the image's HEALTHCHECK now."""
        done = subprocess.run([*self._enter, *podman("healthcheck", "run", self.name)], capture_output=True, timeout=60)
        assert done.returncode in (0, 1), done.stderr
        return done.returncode == 0

    def stop(self):
        subprocess.run(podman("stop", self.name), capture_output=True, check=True)
        return self.process.wait(30)

    def close(self):
        subprocess.run(podman("rm", "--force", "--time=0", self.name), capture_output=True)
        self.process.wait(30)
