"""arm64 on this machine: its programs under qemu, in a private binfmt table, and Debian's kernel."""

import ctypes
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from tests.lab import image, parts

_CLONE_NEWUSER, _CLONE_NEWNS = 0x10000000, 0x20000
_BINFMT = "/proc/sys/fs/binfmt_misc"
# The start of an ELF header for aarch64, and the bits of it that count.
_MAGIC = r"\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\xb7\x00"
_MASK = r"\xff\xff\xff\xff\xff\xff\xff\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff"


def _unpacked(name, architecture, pattern):
    """Debian's packages as files. Installing qemu-user would register it for the whole machine."""
    directory = parts.CACHE / name
    with parts.locked(name):
        if not directory.exists():
            parts.system_tools(parts.IMAGE_PACKAGES)
            staging = directory.with_suffix(".new")
            shutil.rmtree(staging, ignore_errors=True)
            options = ["--variant=extract", f"--arch={architecture}", "--skip=check/qemu", f"--include={pattern}"]
            parts.step(f"Fetching {pattern}", ["mmdebstrap", *options, image.SUITE, staging])
            staging.rename(directory)
    return directory


@cache
def qemu_user():
    return _unpacked("qemu-user", "amd64", "qemu-user") / "usr/bin/qemu-aarch64"


@cache
def kernel():
    """A root that holds /boot and the modules."""
    return _unpacked("arm64-kernel", "arm64", "linux-image-cloud-arm64")


def with_arm64():
    """The start of a command line under which arm64 programs run."""
    return [sys.executable, "-m", __name__, str(qemu_user())]


@cache
def debian_base():
    archive = parts.CACHE / "debian-arm64.tar"
    if not archive.exists():
        options = ["--mode=root", "--variant=minbase", "--arch=arm64", "--skip=check/qemu", "--format=tar", *image.SLIM]
        made = ["mmdebstrap", *options, image.SUITE, f"{archive}.new"]
        parts.step("Making a Debian base for arm64", [*with_arm64(), *made], cwd=parts.CHECKOUT)
        Path(f"{archive}.new").rename(archive)
    return archive


def _enter_private_binfmt(interpreter):
    """A new user namespace has a table of its own. Every ID keeps its number, so that packages can be installed."""
    before, (reader, writer) = os.readlink("/proc/self/ns/user"), os.pipe()
    if (mapper := os.fork()) == 0:  # Only a process outside the namespace may write such maps.
        os.close(writer)
        os.read(reader, 1)
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{os.getppid()}/{name}").write_text("0 0 65536")
        os._exit(0)
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWUSER | _CLONE_NEWNS):
        raise OSError(ctypes.get_errno(), "no user namespace can be made")
    os.close(writer)
    assert os.waitpid(mapper, 0)[1] == 0 and os.readlink("/proc/self/ns/user") != before
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    # Before Linux 6.7 this mount is refused, so the machine's own table is never reached.
    subprocess.run(["mount", "-t", "binfmt_misc", "none", _BINFMT], check=True)
    Path(f"{_BINFMT}/register").write_text(f":aarch64:M::{_MAGIC}:{_MASK}:{interpreter}:FP")


if __name__ == "__main__":
    _enter_private_binfmt(sys.argv[1])
    os.execvp(sys.argv[2], sys.argv[2:])
