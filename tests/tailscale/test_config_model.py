"""Choosing and reading tailscaled's config file."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from containerboot.tailscale.config_model import choose_config_file, parse_daemon_config


@given(st.sets(st.integers(0, 200)), st.integers(0, 200))
def test_the_newest_config_that_the_daemon_understands_is_chosen(versions, capability):
    names = [f"cap-{version}.hujson" for version in versions] + ["..data", "serve-config", "cap-x.hujson"]
    best = max((version for version in versions if version <= capability), default=None)
    assert choose_config_file(names, capability) == (None if best is None else f"cap-{best}.hujson")


@pytest.mark.parametrize(
    ("before", "after", "can_read"),
    [("", "", True), ("// a\n", " // b\n", True), ("\ufeff", "", False), ("", " // b", False)],
)
def test_only_a_config_that_tailscaled_cannot_read_needs_a_copy(before, after, can_read):
    text = f'{before}{{"Version": "alpha0", "ServerURL": "https://a", "Locked": false}}{after}'
    assert parse_daemon_config(text.encode()).daemon_can_read == can_read
