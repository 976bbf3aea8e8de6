"""Asking the entrypoint that runs in this container for its report."""

import os
import socket

import msgspec

from containerboot.base.errors import Transient
from containerboot.base.sockets import accepts_connections
from containerboot.run.report import Depth, Report
from containerboot.settings.flags import daemon_flag
from containerboot.settings.read import report_socket, socket_path

TIMEOUT_SECONDS = 5


class NotRunning(Transient):
    pass


def fetch_report(depth: Depth) -> Report:
    return msgspec.json.decode(ask(depth), type=Report)


def why_unhealthy() -> str:
    """Return why the node is unhealthy, or nothing. native/control.c asks the same, and has the same messages."""
    line = ask(Depth.HEALTH).decode(errors="replace").strip()
    return "" if line == "ok" else line


def daemon_socket() -> str:
    """Return where tailscaled listens. A wrapper script may have chosen that, in variables that we are not given."""
    expected = socket_path(os.environ)
    if os.environ.get("TS_SOCKET") or accepts_connections(report_socket(expected)):
        return expected
    import psutil

    daemons = (each.info["cmdline"] or [""] for each in psutil.process_iter(["cmdline"]))
    paths = {daemon_flag(tuple(argv), "socket") for argv in daemons if os.path.basename(argv[0]) == "tailscaled"}
    answering = [path for path in paths if path and accepts_connections(report_socket(path))]
    return answering[0] if len(answering) == 1 else expected


def ask(depth: Depth, timeout_seconds: float = TIMEOUT_SECONDS) -> bytes:
    """Send a question to the running entrypoint, and return its whole answer, which ends in a line break."""
    path = report_socket(daemon_socket())
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout_seconds)
            connection.connect(path)
            connection.sendall(depth.encode())
            with connection.makefile("rb") as stream:
                if (answer := stream.readline()).endswith(b"\n"):
                    return answer
    except PermissionError:
        raise Transient(f"{path} belongs to another user. Run this as the user that the container runs as.") from None
    except TimeoutError:
        raise Transient(f"containerboot did not answer in {timeout_seconds:g} s. Read the container's log.") from None
    except OSError:
        pass
    raise NotRunning(
        f"containerboot is not running here: nothing answers on {path}."
        " Run this inside its container, with the same TS_SOCKET."
    )
