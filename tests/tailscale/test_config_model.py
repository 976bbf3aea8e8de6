"""Choosing and reading tailscaled's config file."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from containerboot.base.errors import Refused
from containerboot.tailscale.config_model import config_files, parse_daemon_config
from containerboot.tailscale.generations import Generation


@given(st.sets(st.integers(0, 200)), st.integers(0, 141))
def test_the_newest_config_that_the_daemon_understands_is_chosen(versions, capability):
    names = [f"cap-{version}.hujson" for version in versions] + ["..data", "serve-config", "cap-x.hujson"]
    best = max((version for version in versions if version <= capability), default=None)
    offered = config_files(names)
    chosen = offered.get(Generation(capability).choose_config(offered))
    assert chosen == (None if best is None else f"cap-{best}.hujson")


@pytest.mark.parametrize(("capability", "offered", "chosen"), [(142, 152, 152), (131, 142, None), (142, 153, None)])
def test_a_newer_operators_config_is_used_only_where_the_format_is_the_same(capability, offered, chosen):
    assert Generation(capability).choose_config({offered}) == chosen


def test_an_unknown_field_is_refused_unless_the_daemon_is_newer_than_we_know():
    raw = b'{"Version": "alpha0", "Hostnme": "a"}'
    with pytest.raises(Refused, match=r"'Hostnme'.*Write Hostname"):
        parse_daemon_config(raw, Generation(142))
    assert b"Hostnme" in parse_daemon_config(raw, Generation(999)).plain


def test_a_dropped_field_gets_its_default_and_no_field_of_the_file_is_overruled():
    before = b'{"Version": "alpha0", "RunSSHServer": true, "AdvertiseRoutes": ["10.0.0.0/8"], "ShieldsUp": "false"}'
    flags = parse_daemon_config(before, Generation(142)).flags
    assert flags == {"ssh", "advertise-routes"}
    after = parse_daemon_config(b'{"Version": "alpha0", "advertiseRoutes": ["10.1.0.0/16"]}', Generation(142))
    assert after.undoing(flags) == b'{"Version":"alpha0","advertiseRoutes":["10.1.0.0/16"],"RunSSHServer":false}'
