"""`containerbootctl health`."""

import os
import time

import click

from containerboot.base.errors import Transient
from containerboot.base.files import read_note
from containerboot.commands.output import print_json
from containerboot.commands.running import NotRunning, fetch_report, why_unhealthy
from containerboot.run.report import Depth
from containerboot.settings.read import failure_note, socket_path

POLL_SECONDS = 0.1
START_SECONDS = 1  # An entrypoint that was started along with us may not have removed the last one's note yet.


def run(*, as_json: bool, ready: bool, wait_seconds: float = 0) -> int:
    reasons = _await_health(ready, wait_seconds)
    if as_json:
        print_json({"ok": not reasons, "reasons": reasons})
    else:
        click.echo("\n".join(reasons) or "ok")
    return 1 if reasons else 0  # Docker reserves every other code.


def _await_health(ready: bool, wait_seconds: float) -> list[str]:
    """Wait until the node is healthy or ready. Return the reasons if time runs out or the entrypoint has failed."""
    started = time.monotonic()
    note_path = failure_note(socket_path(os.environ))
    has_run = False
    while True:
        waited = time.monotonic() - started
        try:
            if ready:
                reasons = [each.reason for each in fetch_report(Depth.READY).waiting]
            else:
                reasons = list(filter(None, [why_unhealthy()]))
            has_run = True
        except NotRunning as error:
            reasons = [str(error)]
            note = read_note(note_path).decode(errors="replace")
            if note and (has_run or waited >= min(START_SECONDS, wait_seconds)):
                return [f"containerboot has failed: {line}" for line in note.splitlines()]
            if has_run:
                return reasons
        except Transient as error:
            reasons = [str(error)]
        if not reasons or waited >= wait_seconds:
            return reasons
        time.sleep(POLL_SECONDS)
