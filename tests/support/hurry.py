"""The entrypoint with shorter waits, for what would otherwise take minutes to show."""

from tests.fakes.seams.sitecustomize import TIMERS


def hurried(*timers):
    """Return a command that runs the entrypoint in the lab with these entries of TIMERS."""
    lines = []
    for target, value in (pair for name in timers for pair in TIMERS[name].items()):
        module, _, constant = target.partition(":")
        lines += [f"import {module}", f"assert {module}.{constant}", f"{module}.{constant} = {value}"]
    return ["python", "-c", "; ".join([*lines, "from containerboot.__main__ import main", "main()"])]
