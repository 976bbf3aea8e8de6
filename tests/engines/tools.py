"""The engines' programs, unpacked into the lab's cache. Installing them would start them on the machine itself."""

import shutil
import subprocess
from functools import cache

from tests.lab import parts

# Debian 12 and 13 have a Docker that Compose no longer supports, and a containerd that Kubernetes does not.
_NEWER_SUITE = "forky"
_NEWER = ("docker.io", "docker-cli", "containerd")
_USUAL = ("runc", "tini", "containernetworking-plugins", "docker-registry")
_FROM_CONDA = ("docker-compose", "coredns", *(f"kubernetes-{each}=1.34" for each in ("node", "server", "client")))


@cache
def debian():
    """The root of the unpacked packages. Package lists of its own leave the machine's alone."""
    directory = parts.CACHE / "engines-debian"
    with parts.locked("apt"):
        if not (directory / "complete").exists():
            shutil.rmtree(directory, ignore_errors=True)
            apt = directory / "apt"
            (apt / "lists/partial").mkdir(parents=True)
            suite = _said(". /etc/os-release; echo $VERSION_CODENAME")
            mirror = _said(f"apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Release: {suite}'")
            sources = (f"deb [target=Packages] {mirror} {each} main\n" for each in (suite, _NEWER_SUITE))
            (apt / "sources.list").write_text("".join(sources))
            get = ["apt-get", f"--target-release={suite}", "-oAPT::Sandbox::User=root", f"-oDir::Cache={apt}"]
            get += [f"-oDir::Etc::sourcelist={apt}/sources.list", "-oDir::Etc::sourceparts=-"]
            get += [f"-oDir::State::lists={apt}/lists"]
            parts.step("Listing Debian's engines", [*get, "update"])
            newer = (f"{name}/{_NEWER_SUITE}" for name in _NEWER)
            parts.step("Fetching them", [*get, "download", *_USUAL, *newer], cwd=apt)
            for package in apt.glob("*.deb"):
                subprocess.run(["dpkg", "--extract", package, directory], check=True)
            shutil.rmtree(apt)
            (directory / "usr/bin/docker-init").unlink(missing_ok=True)  # It leads to the machine's /usr.
            (directory / "usr/bin/docker-init").symlink_to("tini-static")
            (directory / "complete").touch()
    return directory


def _said(script):
    return subprocess.run(["sh", "-ec", script], capture_output=True, text=True, check=True).stdout.split()[0]


@cache
def conda():
    return parts.from_conda("engines-conda", "kubelet", _FROM_CONDA, "It comes from conda-forge")


def path():
    return f"{debian()}/usr/bin:{debian()}/usr/sbin:{conda()}"
