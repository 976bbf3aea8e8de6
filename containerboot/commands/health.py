"""`containerbootctl health`."""

import click

from containerboot.base.errors import Transient
from containerboot.commands.output import print_json
from containerboot.commands.running import fetch_report
from containerboot.run.report import Depth


def run(*, as_json: bool, ready: bool) -> int:
    try:
        report = fetch_report(Depth.READY if ready else Depth.HEALTH)
        reasons = [trouble.reason for trouble in report.waiting] if ready else list(filter(None, [report.unhealthy]))
    except Transient as error:
        reasons = [str(error)]
    if as_json:
        print_json({"ok": not reasons, "reasons": reasons})
    else:
        click.echo("\n".join(reasons) or "ok")
    return 1 if reasons else 0  # Docker reserves every other code.
