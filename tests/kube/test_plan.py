"""Planning our keys in the state Secret."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from containerboot.base import limits
from containerboot.kube.plan import Claims, Usage, measure, plan_reset, plan_secret
from containerboot.settings.read import parse_settings
from containerboot.tailscale.state import holds_login, state_is_whole
from containerboot.tailscale.tailnet import Node
from tests.support.configs import many_ingress

NODE = Node("n1", "me.ts.net.", ("100.64.0.1", "fd7a::1"))
POD = parse_settings({"KUBERNETES_SERVICE_HOST": "10.43.0.1", "POD_UID": "uid", "POD_IPS": "10.42.0.8"})
USABLE = limits.SECRET_BYTES - limits.SECRET_HEADROOM_BYTES
LOGIN = {
    "_machinekey": b"key",
    "_current-profile": b"profile-ab",
    "_profiles": b'{"ab": {"Key": "profile-ab"}}',
    "profile-ab": b'{"Config": {"NodeID": "n1"}}',
}


def status(count, room):
    planned = plan_secret(POD, 131, Claims(ingress=many_ingress(count)), Usage(other_bytes=USABLE - room))
    return planned.fields["ingress-config.json"], planned.left_out


@given(st.integers(40, 2500))
def test_as_many_claims_as_fit_are_made(room):
    encoded, left_out = status(20, room)
    claimed = json.loads(encoded).get("configs", {})
    assert len(encoded) <= room
    assert len(claimed) == 20 or len(status(len(claimed) + 1, USABLE)[0]) > room
    assert [*claimed, *left_out.get("ingress", [])] == list(many_ingress(20))


@pytest.mark.parametrize(("wanted", "taken"), [(None, 100), (0, 0), (5000, 5000), (USABLE, 100)])
def test_room_is_made_for_a_serve_config_only_if_it_could_fit(wanted, taken):
    usage = measure({"_serve_ab": b"s" * 100, "_machinekey": b"k" * 7, "ingress-config.json": b"ours"})
    assert usage.room_bytes(wanted) == USABLE - 7 - taken


@given(st.builds(Claims, device_id=st.sampled_from([None, "n1"]), in_service=st.sampled_from([None, NODE])))
def test_name_and_addresses_come_and_go_together_and_the_device_id_never_goes(claims):
    fields = plan_secret(POD, 131, claims, Usage()).fields
    assert (fields["device_fqdn"], fields["device_ips"]) == (
        (b"me.ts.net.", b'["100.64.0.1","fd7a::1"]') if claims.in_service else (None, None)
    )
    assert fields.get("device_id", b"kept") is not None


@pytest.mark.parametrize(("key", "is_removed"), [("new", True), ("failed", False), ("", False)])
def test_the_reissue_marker_goes_only_when_there_is_a_new_key(key, is_removed):
    assert ("reissue_authkey" in plan_reset(POD, 131, {"reissue_authkey": b"failed"}, key)) == is_removed


@given(st.sets(st.sampled_from(list(LOGIN))), st.sampled_from(["n1", "another"]))
def test_only_all_of_this_nodes_login_counts_as_stored(keys, node_id):
    stored = {key: LOGIN[key] for key in keys} | {"device_id": b"n1"}
    assert state_is_whole(stored) == (len(keys) in (0, 4))
    assert holds_login(stored, node_id) == (len(keys) == 4 and node_id == "n1")
