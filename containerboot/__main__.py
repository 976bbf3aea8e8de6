"""Dispatch on the command line, before any import that the chosen path does not need."""

import os
import sys

from containerboot import init

COMMANDS = ("check", "doctor", "health", "status")


def main() -> None:
    arguments = sys.argv[1:]
    if not arguments:
        init.become_supervisor()
        from containerboot.run import entrypoint

        # A thread that is stuck in a DNS lookup or an API call must not hold up the exit.
        os._exit(entrypoint.run())
    if arguments[0] in COMMANDS or arguments[0].startswith("-"):
        init.unblock_signals()
        from containerboot.commands.cli import cli

        cli(prog_name="containerboot")
    sys.exit(init.replace_with(arguments))


if __name__ == "__main__":
    main()
