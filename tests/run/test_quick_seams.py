"""The quick tests' own safety: their seams hold, and say so when they do not."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fakes.kernel import FORWARDING
from tests.fakes.measure import MarkedCopy
from tests.fakes.seams import marked_code, sitecustomize


def python(sandbox, script):
    return subprocess.run([sys.executable, "-P", "-c", script], env=sandbox.environ(), capture_output=True, text=True)


def test_every_timer_is_still_where_the_seams_look_for_it(sandbox, monkeypatch):
    sandbox.shorten(*sitecustomize.TIMERS)
    monkeypatch.setitem(sitecustomize.TIMERS, "moved", {"containerboot:NO_SUCH_SECONDS": 1})
    with pytest.raises(LookupError, match="NO_SUCH_SECONDS has moved"):
        sandbox.shorten("moved")


def test_a_child_sees_the_stand_in_kernel(sandbox):
    sandbox.kernel.set_sysctl(FORWARDING[4], "stand-in")
    assert python(sandbox, "print(open('/proc/sys/net/ipv4/ip_forward').read().strip())").stdout == "stand-in\n"


def test_a_program_that_is_no_stand_in_is_stopped_and_reported(sandbox):
    outside = sandbox.directory / "outside"
    outside.write_text("#!/bin/sh\necho ran\n")
    outside.chmod(0o755)
    done = python(sandbox, f"import subprocess; subprocess.run([{os.fspath(outside)!r}])")
    assert (done.returncode, done.stdout) == (1, "")
    escapes = sandbox.kernel.path("/escapes")
    assert "is not among the stand-in programs" in escapes.read_text()
    escapes.unlink()


def test_only_statements_that_ran_are_counted_even_in_a_process_that_is_killed(sandbox, tmp_path):
    copy, sandbox.env[marked_code.VARIABLE] = MarkedCopy(tmp_path), tmp_path
    assert python(sandbox, "import os, containerboot.init; os.kill(os.getpid(), 9)").returncode == -9
    ran = [
        Path(source).read_text().splitlines()[line - 1] for source, lines in copy.lines_run().items() for line in lines
    ]
    assert "def become_supervisor() -> None:" in ran
    assert [line for line in ran if line.startswith(" ")] == []
