"""What our keys in the state Secret should hold. Claims come from receipts, never from config."""

from collections.abc import Mapping

import msgspec

from containerboot.base import limits
from containerboot.run.snapshot import SecretPlan, Snapshot
from containerboot.settings.model import Settings

INGRESS_STATUS = "ingress-config.json"
EGRESS_STATUS = "egress-services"
FLAGS_RECORD = "containerboot_flags"
REISSUE_MARKER = "reissue_authkey"
_CLAIMS = ("device_fqdn", "device_ips", "https_endpoint", INGRESS_STATUS, EGRESS_STATUS)
_DAEMON_STATE = ("_machinekey", "_current-profile", "_profiles")


def pod_fields(settings: Settings, capability: int) -> dict[str, bytes | None]:
    fields: dict[str, bytes | None] = {"tailscale_capver": str(capability).encode()}
    if settings.pod_uid:
        fields["pod_uid"] = settings.pod_uid.encode()
    return fields


def plan_reset(settings: Settings, capability: int, stored: Mapping[str, bytes], auth_key: str) -> SecretPlan:
    """One patch, so that the new Pod's UID is never seen beside the old Pod's claims. `device_id` stays."""
    patch = pod_fields(settings, capability) | dict.fromkeys(_CLAIMS)
    if auth_key and stored.get(REISSUE_MARKER, auth_key.encode()) != auth_key.encode():
        patch[REISSUE_MARKER] = None
    return patch


def plan_secret(settings: Settings, capability: int, snapshot: Snapshot) -> SecretPlan:
    node, firewall, serve = snapshot.node, snapshot.firewall, snapshot.serve
    fields = pod_fields(settings, capability) | dict.fromkeys(_CLAIMS)
    if node:
        fields["device_id"] = node.id.encode()
    if firewall:
        fields[INGRESS_STATUS], fields[EGRESS_STATUS] = firewall.ingress_status, firewall.egress_status
    # Operator Pods have no probes, so these two keys are the only way to say that the node is down.
    if firewall and node and firewall.node.id == node.id:
        fields["device_fqdn"] = firewall.node.fqdn.encode()
        fields["device_ips"] = msgspec.json.encode(firewall.node.addresses)
    if serve and serve.https_endpoint:
        fields["https_endpoint"] = serve.https_endpoint.encode()
    if not settings.config_dir:
        fields[FLAGS_RECORD] = snapshot.flags_record
    return fields


def plan_forget_identity(stored: Mapping[str, bytes]) -> SecretPlan:
    """Once a new auth key is there: remove the device that the operator has deleted."""
    keys = [REISSUE_MARKER, "device_id", "device_fqdn", "device_ips", *_DAEMON_STATE]
    if profile := profile_key(stored):
        keys.append(profile)
    return dict.fromkeys(keys)


def profile_key(stored: Mapping[str, bytes]) -> str:
    return stored.get("_current-profile", b"").decode(errors="replace")


def state_is_whole(stored: Mapping[str, bytes]) -> bool:
    """Whether tailscaled has written all of a login or none of it. Stopping it in between loses a single-use key."""
    has_profile = any(key.startswith("profile-") for key in stored)
    return len({has_profile, *(key in stored for key in _DAEMON_STATE)}) == 1


def status_room_bytes(stored: Mapping[str, bytes]) -> int:
    others = sum(len(value) for key, value in stored.items() if key not in (INGRESS_STATUS, EGRESS_STATUS))
    return max(0, limits.SECRET_BYTES - limits.SECRET_HEADROOM_BYTES - others)
