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
    path = report_socket(socket_path(os.environ))
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(TIMEOUT_SECONDS)
            connection.connect(path)
            connection.sendall(depth.encode())
            with connection.makefile("rb") as answer:
                return msgspec.json.decode(answer.read(), type=Report)
    except PermissionError:
        raise Transient(f"{path} belongs to another user. Run this as the user that the container runs as.") from None
    except TimeoutError:
        raise Transient(f"containerboot did not answer in {TIMEOUT_SECONDS} s. Read the container's log.") from None
    except (OSError, msgspec.DecodeError):
        raise NotRunning(
            f"containerboot is not running here: nothing answers on {path}."
            " Run this inside its container, with the same TS_SOCKET."
        ) from None
