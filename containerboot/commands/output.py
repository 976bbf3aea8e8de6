"""How commands print. click drops the colour unless a terminal is reading."""

import os
import shutil
import sys
import textwrap
from collections.abc import Mapping, Sequence

import click
import msgspec
from msgspec import Struct

from containerboot.base import log

GOOD = "green"
DOUBTFUL = "yellow"
BAD = "red"
LABEL_WIDTH = 13
NARROWEST = 20
OK = "ok"
WARN = "warn"
FAIL = "fail"
COLOURS = {OK: GOOD, WARN: DOUBTFUL, FAIL: BAD}
CANNOT_TELL = 3


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def print_row(label: str, text: str, colour: str | None = None, *, wrap: bool = False) -> None:
    """Print a label and its text, without control characters, since names come from files and the network.

    Without `wrap`, lines are broken only for a terminal. A word is never broken, so that a URL can be copied.
    """
    lines = [log.clean(text)]
    if wrap or sys.stdout.isatty():
        width = max(shutil.get_terminal_size().columns - LABEL_WIDTH, NARROWEST)
        lines = textwrap.wrap(lines[0], width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    styled = click.style(f"{label:<{LABEL_WIDTH}}", fg=colour, bold=True)
    click.echo(styled + f"\n{'':<{LABEL_WIDTH}}".join(lines), color=False if os.environ.get("NO_COLOR") else None)


def print_rows(label: str, lines: Sequence[str], colour: str | None = None, *, wrap: bool = False) -> None:
    for number, line in enumerate(lines):
        print_row("" if number else label, line, colour, wrap=wrap)


def print_extras(extras: Mapping[str, str], *, wrap: bool = False) -> None:
    for name, text in extras.items():
        print_row(name.replace("_", " ").capitalize(), text, wrap=wrap)


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = [headings, *([log.clean(cell) or "-" for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def cannot_tell(error: Exception, candidates: Mapping[str, str], *, as_json: bool) -> int:
    """Say why a workstation's command has no answer. `candidates` has names that it would take, with hosts."""
    if as_json:
        print_json({"error": log.clean(str(error))} | ({"candidates": list(candidates)} if candidates else {}))
    click.echo(log.clean(str(error)), err=True)
    for name, host in candidates.items():
        click.echo(log.clean(f"  {name}  ({host})"), err=True)
    return CANNOT_TELL


def span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


class Finding(Struct):
    test: str
    result: str
    detail: str  # For a warning or a failure: the cause, then the fix.
