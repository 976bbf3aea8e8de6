"""Asking the entrypoint that runs in this container for its report."""

import os
import socket

import msgspec

from containerboot.base.errors import Transient
from containerboot.run.report import Depth, Report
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


def ask(depth: Depth, timeout_seconds: float = TIMEOUT_SECONDS) -> bytes:
    """Send a question to the running entrypoint, and return its whole answer, which ends in a line break."""
    path = report_socket(socket_path(os.environ))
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
