"""What the CLI prints."""

import asyncio
import sys

import pytest

from containerboot.base.errors import Refused
from containerboot.tailscale.cli import LONGEST_LINE_BYTES, LONGEST_SHOWN, run_cli


@pytest.mark.parametrize("size", [LONGEST_SHOWN + 1, 65_537, 5_000_000])
def test_a_long_line_is_cut_short_and_the_next_is_whole(size):
    script, lines = f"print('x' * {size}); print('next'); print('y' * {size}, end=''); exit(1)", []
    with pytest.raises(Refused) as refusal:
        asyncio.run(run_cli([sys.executable, "-c", script], {}, lines.append))
    assert lines == ["x" * LONGEST_SHOWN + "...", "next", "y" * LONGEST_SHOWN + "..."]
    assert str(refusal.value) == "y" * LONGEST_SHOWN


def test_a_line_past_the_limit_is_refused_and_not_shown():
    script, lines = f"print('x' * {2 * LONGEST_LINE_BYTES})", []
    with pytest.raises(Refused, match="a line of over 8 MiB"):
        asyncio.run(run_cli([sys.executable, "-c", script], {}, lines.append))
    assert lines == []
