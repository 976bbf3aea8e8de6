"""Dispatch on the command line, before any import that the chosen path does not need."""

import os
import sys

from containerboot import init
from containerboot.commands import NAMES


def main() -> None:
    arguments = sys.argv[1:]
    if not arguments:
        init.become_supervisor()
        from containerboot.run import entrypoint

        # A thread that is stuck in a DNS lookup or a file read must not hold up the exit.
        os._exit(entrypoint.run())
    if arguments[0] in NAMES or arguments[0].startswith("-"):
        _run_command("containerboot")
    sys.exit(init.replace_with(arguments))


def control() -> None:
    """`containerbootctl`: the commands alone. Tailscale's image has a `containerboot` too, which ignores arguments."""
    _run_command("containerbootctl")


def kubectl_plugin() -> None:
    """kubectl finds it on PATH by its name, `kubectl-containerboot`."""
    _run_command("kubectl containerboot")


def _run_command(program: str) -> None:
    init.unblock_signals()
    legacy_counts = {}
    if sys.argv[1:2] == ["status"]:
        from containerboot.forward.legacy_counters import read_legacy_counters

        # Its forks end before click and the rest load. Together they would take 16 MiB of the container's limit.
        legacy_counts = read_legacy_counters()
    from containerboot.commands.cli import cli

    cli(prog_name=program, obj=legacy_counts)


if __name__ == "__main__":
    main()
