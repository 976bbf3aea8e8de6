"""The lab's real parts, built or installed once into a cache outside the checkout.

Run as `python -m tests.lab.parts`. With `image-python` or `oldest-python`, it prints the path of that Python instead.
It needs only the standard library.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
import tomllib
from contextlib import contextmanager
from functools import cache
from pathlib import Path


def _added_versions():
    for entry in filter(None, map(str.strip, os.environ.get("CONTAINERBOOT_LAB_VERSIONS", "").split(","))):
        if not re.fullmatch(r"v?[0-9]+\.[0-9]+\.[0-9]+", entry):
            sys.exit(f"CONTAINERBOOT_LAB_VERSIONS holds {entry!r}. Give whole versions, such as v1.104.7,v1.106.4.")
        yield entry.removeprefix("v")


def _numbers(version):
    return tuple(map(int, version.split(".")))


CHECKOUT = Path(__file__).resolve().parents[2]
OLD, NEW = "1.94.2", re.search(r"TAILSCALE_VERSION=v(.+)", (CHECKOUT / "Dockerfile").read_text())[1]
VERSIONS = tuple(sorted({OLD, NEW, *_added_versions()}, key=_numbers))
PEBBLE = "v2.10.3"
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
PYTHONS = {"image-python": "3.13", "oldest-python": PROJECT["requires-python"].removeprefix(">=")}
CACHE = Path(os.environ.get("CONTAINERBOOT_LAB_CACHE") or Path.home() / ".cache/containerboot-lab")
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
DEBIAN_PACKAGES = {
    "busybox": "busybox",
    "conntrack": "conntrack",
    "ethtool": "ethtool",
    "git": "git",
    "ip": "iproute2",
    "iptables-legacy": "iptables",
    "nft": "nftables",
    "openssl": "openssl",
    "setpriv": "util-linux",
    "sysctl": "procps",
}
IMAGE_PACKAGES = {"podman": "podman", "runc": "runc", "mmdebstrap": "mmdebstrap"}


class Missing(Exception):
    """A prerequisite that we cannot install, and how to get it."""


def versions_since(first):
    return [version for version in VERSIONS if _numbers(version) >= _numbers(first)]


def step(what, argv, **options):
    """Run a long command, and show that it is still going."""
    print(f"  {what} ", end="", flush=True, file=sys.stderr)
    started = time.monotonic()
    process = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    while True:
        try:
            output, _ = process.communicate(timeout=10)
            break
        except subprocess.TimeoutExpired:
            print(".", end="", flush=True, file=sys.stderr)
    print(f" {time.monotonic() - started:.0f} s", file=sys.stderr)
    if process.returncode:
        raise Missing(f"{what} failed:\n{output[-4000:]}")


@contextmanager
def locked(name):
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def system_tools(packages=DEBIAN_PACKAGES, *apt_options):
    if sys.platform != "linux" or os.geteuid() != 0:
        raise Missing("The lab makes network namespaces, so it needs root on Linux. Run this with sudo, or in a VM.")
    with locked("apt"):
        missing = sorted({package for tool, package in packages.items() if not shutil.which(tool, path=SYSTEM_PATH)})
        if missing and not shutil.which("apt-get"):
            raise Missing(f"Install these with your package manager (Debian's names): {' '.join(missing)}")
        if missing:
            step("Updating the package lists", ["apt-get", "update"])
            env = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
            step(f"Installing {' '.join(missing)}", ["apt-get", "install", "-y", *apt_options, *missing], env=env)


def go():
    if program := shutil.which("go"):
        return program
    raise Missing("Go is missing. Install Go 1.26.6 or newer from go.dev/dl, and put it on PATH.")


def _go_build(name, program, what, arguments, cwd=None):
    """The directory that holds `program`. A build that was cut short leaves nothing there."""
    directory = CACHE / name
    if (directory / program).exists():  # The lock may be held for minutes, for another program of this directory.
        return directory
    with locked(name):
        if not (directory / program).exists():
            staging = CACHE / f"{name}.building"
            env = os.environ | {"CGO_ENABLED": "0", "GOBIN": str(staging)}
            step(what, [go(), "install", "-trimpath", *arguments], env=env, cwd=cwd)
            directory.mkdir(exist_ok=True)
            for built in sorted(staging.iterdir(), key=lambda path: path.name == program):
                built.rename(directory / built.name)
            staging.rmdir()
    return directory


def _tailscale_programs(version, names):
    stamps = " ".join(f"-X tailscale.com/version.{stamp}Stamp={version}" for stamp in ("long", "short"))
    packages = [f"tailscale.com/cmd/{name}@v{version}" for name in names]
    what = f"Building {', '.join(names)} v{version} (minutes, once)"
    return _go_build(f"tailscale-v{version}", names[0], what, ["-ldflags", stamps, *packages])


@cache
def tailscale(version):
    """Holds tailscaled, tailscale and, as our peer, Tailscale's own containerboot."""
    return _tailscale_programs(version, ["tailscaled", "tailscale", "containerboot"])


@cache
def capability(version):
    argv = [tailscale(version) / "tailscale", "version", "--json"]
    return json.loads(subprocess.run(argv, capture_output=True, check=True).stdout)["cap"]


@cache
def operator(version):
    return _tailscale_programs(version, ["k8s-operator"]) / "k8s-operator"


@cache
def operator_manifest(version):
    argv = [go(), "mod", "download", "-json", f"tailscale.com@v{version}"]
    module = json.loads(subprocess.run(argv, capture_output=True, check=True, cwd="/").stdout)
    return Path(module["Dir"]) / "cmd/k8s-operator/deploy/manifests/operator.yaml"


@cache
def pebble():
    package = f"github.com/letsencrypt/pebble/v2/cmd/pebble@{PEBBLE}"
    return _go_build(f"pebble-{PEBBLE}", "pebble", "Building the test CA", [package]) / "pebble"


@cache
def control():
    source = Path(__file__).parent / "control"
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(source.iterdir()))).hexdigest()[:12]
    return _go_build(f"control-{digest}", "control", "Building the control server", ["."], cwd=source) / "control"


@cache
def kubernetes():
    """Holds kube-apiserver and etcd."""
    if assets := os.environ.get("KUBEBUILDER_ASSETS"):
        return Path(assets)
    fix = "Set KUBEBUILDER_ASSETS to a directory that holds it and etcd"
    return from_conda("kubernetes", "kube-apiserver", ["kubernetes-server=1.34", "etcd"], fix)


def from_conda(name, program, packages, fix):
    directory = CACHE / name
    with locked(name):
        if not (directory / "bin" / program).exists():
            if not shutil.which("micromamba"):
                raise Missing(f"{program} is missing. {fix}, or put micromamba on PATH and it is installed for you.")
            step(
                f"Installing {program}", ["micromamba", "create", "-y", "-p", directory, "-c", "conda-forge", *packages]
            )
    return directory / "bin"


@cache
def prometheus():
    """Holds prometheus and promtool. Debian's package is only unpacked, since installing it starts a service."""
    if (found := shutil.which("promtool")) and shutil.which("prometheus", path=Path(found).parent):
        return Path(found).parent
    directory = CACHE / "prometheus"
    with locked("apt"):
        if not (directory / "usr/bin/promtool").exists():
            if not shutil.which("apt-get"):
                raise Missing("prometheus and promtool are missing. Put them on PATH.")
            directory.mkdir(exist_ok=True)
            # From Debian 13 on, promtool is a package of its own.
            script = "apt-get update && apt-get download prometheus && { apt-get download promtool || true; }"
            script += ' && for each in *.deb; do dpkg -x "$each" . && rm "$each"; done'
            step("Fetching Prometheus", ["sh", "-c", script], cwd=directory)
    return directory / "usr/bin"


def python(version):
    """A Python whose version begins with this one, and that can make a venv."""
    name = "python" + ".".join(version.split(".")[:2])
    test = f"import ensurepip, platform; assert (platform.python_version() + '.').startswith('{version}.')"
    if (found := shutil.which(name)) and subprocess.run([found, "-c", test], capture_output=True).returncode == 0:
        return Path(found)
    return from_conda(f"python-{version}", name, [f"python={version}"], f"Put Python {version} on PATH") / name


@cache
def libraries(*requirements):
    """A directory for PYTHONPATH, with other releases of our dependencies than the locked ones."""
    name = "libraries-" + hashlib.sha256(repr((sys.version, requirements)).encode()).hexdigest()[:12]
    with locked(name):
        if not (CACHE / name).exists():
            install = [sys.executable, "-m", "pip", "install", "--upgrade", f"--target={CACHE / name}.new"]
            step(f"Fetching {' '.join(requirements)}", [*install, *requirements])
            (CACHE / f"{name}.new").rename(CACHE / name)
    return CACHE / name


def prepare(*, everything=True):
    system_tools()
    kubernetes()
    for version in VERSIONS if everything else [NEW]:
        tailscale(version)
    control()
    if everything:
        for version in VERSIONS:
            operator(version)
            operator_manifest(version)
        pebble()
        prometheus()


if __name__ == "__main__":
    try:
        if sys.argv[1:]:
            print(python(PYTHONS[sys.argv[1]]))
        else:
            prepare()
    except Missing as error:
        sys.exit(str(error))
