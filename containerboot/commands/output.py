"""How commands print. click drops the colour unless a terminal is reading."""

import os
from collections.abc import Sequence

import click
import msgspec

from containerboot.base import log

GOOD, DOUBTFUL, BAD = "green", "yellow", "red"
LABEL_WIDTH = 13


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def print_row(label: str, text: str, colour: str | None = None) -> None:
    """Names come from files and from the network, so no control character of theirs reaches the terminal."""
    styled = click.style(f"{label:<{LABEL_WIDTH}}", fg=colour, bold=True)
    click.echo(f"{styled}{log.clean(text)}", color=False if os.environ.get("NO_COLOR") else None)


def print_rows(label: str, lines: Sequence[str], colour: str | None = None, most: int | None = None) -> None:
    shown = list(lines[:most])
    if len(lines) > len(shown):
        shown.append(f"and {len(lines) - len(shown)} more (--all lists them)")
    for number, line in enumerate(shown):
        print_row("" if number else label, line, colour)
