"""The arm64 image on a real arm64 kernel: qemu boots Debian's, with the image's files as its whole root."""

import shlex
import shutil
import subprocess
from functools import cache

from tests.lab import parts
from tests.lab.world import BRIDGE4, end
from tests.release import emulation

_MODULES = ("net", "lib", "crypto", "arch", "drivers/net", "drivers/virtio", "drivers/char")
_INIT = """#!/bin/sh
set -e
export PATH=/usr/local/bin:/usr/sbin:/usr/bin
mkdir -p /proc /sys /dev
mount -t proc none /proc; mount -t sysfs none /sys; mount -t devtmpfs none /dev
for module in virtio_mmio virtio_pci virtio_net tun; do modprobe $module || true; done
echo /usr/bin/modprobe >/proc/sys/kernel/modprobe
ip link set lo up; ip link set eth0 up
ip addr add {address}/16 dev eth0; ip route add default via {gateway}
echo "This is $(uname -m)"
exec env {variables} /usr/local/bin/containerboot
"""


def _archive(root):
    listed = "find . | busybox cpio -o -H newc"
    return subprocess.run(["sh", "-ec", listed], cwd=root, capture_output=True, check=True).stdout


@cache
def _modules():
    root = parts.CACHE / "arm64-modules"
    (source,) = (emulation.kernel() / "usr/lib/modules").iterdir()
    target = root / "usr/lib/modules" / source.name
    shutil.rmtree(root, ignore_errors=True)
    for folder in _MODULES:
        shutil.copytree(source / "kernel" / folder, target / "kernel" / folder)
    for listing in source.glob("modules.*"):
        shutil.copy(listing, target)
    (root / "lib").symlink_to("usr/lib")
    script = f"find {target} -name '*.ko.xz' -exec unxz {{}} +; depmod -b {root} {source.name}; rm {root}/lib"
    subprocess.run(["sh", "-ec", script], env={"PATH": parts.SYSTEM_PATH}, check=True)
    return _archive(root)


class VirtualMachine:
    def __init__(self, lab, files, env):
        """`files` is a directory that holds the image's."""
        packages = {"qemu-system-aarch64": "qemu-system-arm", "depmod": "kmod", "unxz": "xz-utils"}
        parts.system_tools(packages, "--no-install-recommends")
        number = lab.world.number()
        tap, self.ipv4, home = f"tap{number}", f"10.42.200.{number % 250 + 1}", lab.directory / f"vm-{number}"
        variables = shlex.join(f"{name}={value}" for name, value in {"TS_NO_LOGS_NO_SUPPORT": "true", **env}.items())
        (home / "root").mkdir(parents=True)
        (home / "root/init").write_text(_INIT.format(address=self.ipv4, gateway=BRIDGE4, variables=variables))
        (home / "root/init").chmod(0o755)
        (home / "initrd").write_bytes(_archive(files) + _modules() + _archive(home / "root"))
        lab.world.sh(f"ip tuntap add {tap} mode tap; ip link set {tap} master bridge up")
        (vmlinuz,) = (emulation.kernel() / "boot").glob("vmlinuz-*")
        argv = [
            *("qemu-system-aarch64", "-machine", "virt", "-cpu", "cortex-a72", "-smp", "2", "-m", "1536"),
            *("-nographic", "-no-reboot", "-kernel", vmlinuz, "-initrd", home / "initrd", "-append", "quiet panic=-1"),
            *("-netdev", f"tap,id=lab,ifname={tap},script=no,downscript=no"),
            *("-device", f"virtio-net-pci,netdev=lab,romfile=,mac=52:54:00:00:00:{number % 250:02x}"),
        ]
        self._log = home / "console.log"
        self.process = lab.world.spawn(argv, self._log)
        lab.sources_of_logs.append(self)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def logs(self):
        yield "console", self.log[-6000:]

    def close(self):
        end(self.process)
