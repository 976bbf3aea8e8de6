"""The container's well-known paths, programs and mounts."""

import os

from containerboot.base.errors import Refused

CLI_SOCKET = "/var/run/tailscale/tailscaled.sock"
SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
RESOLV_CONF = "/etc/resolv.conf"
RESOLV_BACKUP = "/etc/resolv.pre-tailscale-backup.conf"  # tailscaled makes it.
TERMINATION_LOG = "/dev/termination-log"


def is_in_pod() -> bool:
    return bool(os.environ.get("KUBERNETES_SERVICE_HOST"))


def find_program(name: str) -> str | None:
    """Do as `shutil.which`, whose module would hold up tailscaled's launch by 2 ms."""
    paths = (os.path.join(directory, name) for directory in os.get_exec_path())
    return next((path for path in paths if os.access(path, os.X_OK) and os.path.isfile(path)), None)


def mount_of(path: str) -> tuple[str, str]:
    """Return the mount point that holds `path`, and the type of its file system."""
    path = os.path.realpath(path)
    best = ("/", "")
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


def why_neighbours_lack_socket(socket_path: str) -> str:
    """Return a warning if the CLI's directory is a volume, in which our link leads out of the volume."""
    directory = os.path.realpath(os.path.dirname(CLI_SOCKET))
    if not os.path.isdir(directory) or mount_of(directory)[0] != directory:
        return ""
    return (
        f"{os.path.dirname(CLI_SOCKET)} is a volume, but holds only a link to {socket_path}, which another container"
        f" cannot follow. To share tailscaled's socket, set TS_SOCKET={CLI_SOCKET}."
    )


def write_termination_message(text: str) -> None:
    """Leave the cause of a failure for the Pod's status. The file exists only under a kubelet."""
    try:
        with open(TERMINATION_LOG, "r+b") as file:
            file.truncate()
            file.write(text.encode(errors="replace")[:4096])
    except OSError:
        return
