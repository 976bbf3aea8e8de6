"""The container's devices, sysctls and well-known paths."""

import errno
import os
import re
import stat
from contextlib import suppress

from containerboot.base.errors import Refused

TUN = "/dev/net/tun"
CLI_SOCKET = "/var/run/tailscale/tailscaled.sock"
SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
RESOLV_CONF, RESOLV_BACKUP = "/etc/resolv.conf", "/etc/resolv.pre-tailscale-backup.conf"  # The second is tailscaled's.
TERMINATION_LOG = "/dev/termination-log"
FORWARDING = {4: "net.ipv4.ip_forward", 6: "net.ipv6.conf.all.forwarding"}
CHOWN, NET_ADMIN, NET_RAW, MKNOD = 0, 12, 13, 27
_RTF_REJECT, _RTF_ADDRCONF = 0x200, 0x40000
_SHELLS = (b"sh", b"ash", b"bash", b"dash", b"ksh", b"zsh")
_CONTAINER_LINKS = r"(docker|podman|cni)[0-9]+|br-[0-9a-f]{12}|cilium_host|cali[0-9a-f]{11}"


def _in_pod() -> bool:
    return bool(os.environ.get("KUBERNETES_SERVICE_HOST"))


def _tun_fix() -> str:
    if _in_pod():
        return "Set securityContext.privileged, or ask a device plugin for it; or set TS_USERSPACE=true."
    return (
        f"List it under `devices:` ({TUN}:{TUN}), not under `volumes:`, and add NET_ADMIN;"
        " or make the container privileged; or set TS_USERSPACE=true."
    )


def find_program(name: str) -> str | None:
    paths = (os.path.join(directory, name) for directory in os.get_exec_path())
    return next((path for path in paths if os.access(path, os.X_OK) and os.path.isfile(path)), None)


def _sysctl_path(name: str) -> str:
    return f"/proc/sys/{name.replace('.', '/')}"


def sysctl(name: str) -> str | None:
    try:
        with open(_sysctl_path(name)) as file:
            return file.read().strip()
    except OSError:
        return None


def has_link(name: str) -> bool:
    return os.path.isdir(f"/proc/sys/net/ipv4/conf/{name}")


def why_no_ipv6() -> str:
    """Return why IPv6 cannot be used here, or nothing if it can."""
    if not os.path.isdir("/proc/sys/net/ipv6"):
        return "the kernel has no IPv6"
    switches = ("net.ipv6.conf.all.disable_ipv6", "net.ipv6.conf.all.disable_policy")
    return next((f"IPv6 is off here ({name} is 1)" for name in switches if sysctl(name) == "1"), "")


def ipv6_default_routes() -> list[bool]:
    """Return for each default route whether a router advertised it. A kernel that forwards ignores those."""
    try:
        with open("/proc/net/ipv6_route") as routes:
            flags = [int(words[8], 16) for words in map(str.split, routes) if words[1] == "00"]
    except OSError:
        return []
    return [bool(each & _RTF_ADDRCONF) for each in flags if not each & _RTF_REJECT]


def check_forwarding(family: int) -> bool:
    """Return whether the family's forwarding is on. Raises Refused if it is off and we cannot turn it on."""
    name = FORWARDING[family]
    if sysctl(name) == "1":
        return True
    if not os.access(_sysctl_path(name), os.W_OK):
        raise Refused(_forwarding_refusal(name))
    return False


def _forwarding_refusal(name: str) -> str:
    compose = "" if _in_pod() else "under `sysctls:` in Compose, or "
    return (
        f"{name} is not 1, and this container may not change it. Set it {compose}with a privileged init container"
        " in Kubernetes, or make this container privileged."
    )


def enable_forwarding(family: int) -> None:
    # Read first: /proc/sys is often read-only but already right.
    if check_forwarding(family):
        return
    try:
        with open(_sysctl_path(FORWARDING[family]), "w") as file:
            file.write("1")
    except OSError:
        raise Refused(_forwarding_refusal(FORWARDING[family])) from None


def check_tun() -> bool:
    """Return whether the tun device exists. Raises Refused if it is unusable, or missing and cannot be made."""
    try:
        if not stat.S_ISCHR(os.stat(TUN).st_mode):
            raise Refused(f"{TUN} is not a device. {_tun_fix()}")
        os.close(os.open(TUN, os.O_RDWR))
    except FileNotFoundError:
        if not has_capability(MKNOD):
            raise Refused(f"{TUN} is missing, and this container may not make it. {_tun_fix()}") from None
        return False
    except OSError as error:
        fix = "Run `modprobe tun` on the host, or set TS_USERSPACE=true." if error.errno == errno.ENODEV else _tun_fix()
        raise Refused(f"{TUN} cannot be opened: {error.strerror}. {fix}") from None
    return True


def ensure_tun() -> None:
    if check_tun():
        return
    try:
        os.makedirs(os.path.dirname(TUN), 0o755, exist_ok=True)
        os.mknod(TUN, stat.S_IFCHR | 0o600, os.makedev(10, 200))
    except OSError as error:
        raise Refused(f"{TUN} is missing and cannot be made: {error.strerror}. {_tun_fix()}") from None
    check_tun()


def has_capability(bit: int) -> bool:
    with open("/proc/self/status") as status:
        mask = next(line.split()[1] for line in status if line.startswith("CapEff:"))
    return bool(int(mask, 16) >> bit & 1)


def check_net_admin() -> None:
    if not has_capability(NET_ADMIN):
        where = "securityContext.capabilities" if _in_pod() else "`cap_add:`"
        raise Refused(
            "TS_USERSPACE=false needs the NET_ADMIN capability, which this process lacks."
            f" Run as root and add it under {where}, or set TS_USERSPACE=true."
        )


def mount_of(path: str) -> tuple[str, str]:
    """Return the mount point that holds `path`, and the type of its file system."""
    path, best = os.path.realpath(path), ("/", "")
    with open("/proc/self/mounts", errors="replace") as mounts:
        for line in mounts:
            _, escaped, kind, *_ = line.split()
            point = escaped.replace("\\040", " ")
            if f"{path}/".startswith(f"{point.rstrip('/')}/") and len(point) >= len(best[0]):
                best = (point, kind)
    return best


def link_cli_socket(socket_path: str) -> None:
    """Let a plain `tailscale` command find the daemon."""
    target = os.path.abspath(socket_path)
    if os.path.realpath(CLI_SOCKET) == os.path.realpath(target):
        return
    try:
        os.makedirs(os.path.dirname(CLI_SOCKET), 0o700, exist_ok=True)
        if os.path.islink(CLI_SOCKET):  # A real socket there is another daemon's.
            os.unlink(CLI_SOCKET)
        os.symlink(target, CLI_SOCKET)
    except OSError as error:
        raise Refused(
            f"{CLI_SOCKET} cannot be linked to the daemon's socket: {error.strerror}."
            f" Run the CLI as `tailscale --socket={target}`."
        ) from None


def write_termination_message(text: str) -> None:
    """Leave the cause of a failure for the Pod's status. The file exists only under a kubelet."""
    try:
        with open(TERMINATION_LOG, "r+b") as file:
            file.truncate()
            file.write(text.encode(errors="replace")[:4096])
    except OSError:
        return


def has_wrapper() -> bool:
    """Return whether a script runs beside us: a shell is our parent, or left a child behind when it became us."""

    def read(pid: int, name: str) -> bytes:
        with suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
        return b""

    own, parent = os.getpid(), os.getppid()
    if os.path.basename(read(parent, "cmdline").partition(b"\0")[0]) in _SHELLS:
        return True
    started_as = 1 if parent == 1 and b"containerboot" in read(1, "cmdline") else own  # PID 1 forks at its start.
    return bool(set(map(int, read(started_as, f"task/{started_as}/children").split())) - {own})


def is_hosts_network() -> bool:
    """Return whether this network is plainly a host's own: the machine's first, or one with containers' bridges."""
    if sysctl("net.core.netdev_max_backlog") is not None:  # Linux shows this only in the first.
        return True
    with suppress(OSError):
        return any(re.fullmatch(_CONTAINER_LINKS, link) for link in os.listdir("/proc/sys/net/ipv4/conf"))
    return False
