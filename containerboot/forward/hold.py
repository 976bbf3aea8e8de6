"""The sign that containerboot-hold waits for before it starts an app. Its source is native/hold.c."""

import socket
from contextlib import suppress
from typing import NoReturn

from containerboot.base.facts import Fact, until

NAME = "\0containerboot-kill-switch"


async def release_apps(is_guarded: Fact[bool], exit_node_fault: Fact[str]) -> NoReturn:
    """Keep the socket bound while the kill switch's rules are in and the exit node works."""

    def is_safe() -> bool:
        return is_guarded.value and not exit_node_fault.value

    while True:
        await until(is_safe, is_guarded, exit_node_fault)
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sign:
            with suppress(OSError):  # Another node on this network has bound it already.
                sign.bind(NAME)
            await until(lambda: not is_safe(), is_guarded, exit_node_fault)
