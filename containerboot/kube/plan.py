"""What our keys in the state Secret should hold. Claims come from receipts, never from config."""

from collections.abc import Callable, Mapping

import msgspec
from msgspec import Struct

from containerboot.base import limits
from containerboot.base.addresses import Address, of_family
from containerboot.settings.model import Settings
from containerboot.tailscale.state import FLAGS_RECORD, LOGIN_KEYS, profile_key
from containerboot.tailscale.tailnet import Node

INGRESS_STATUS = "ingress-config.json"
EGRESS_STATUS = "egress-services"
REISSUE_MARKER = "reissue_authkey"
_CLAIMS = ("device_fqdn", "device_ips", "https_endpoint", INGRESS_STATUS, EGRESS_STATUS)
FAILOVER_KEY = "containerboot_failover"
_OF_ONE_RUN = (FAILOVER_KEY, "containerboot_watch")  # A start removes them. The second is never written.
_USABLE_BYTES = limits.SECRET_BYTES - limits.SECRET_HEADROOM_BYTES

Patch = Mapping[str, bytes | None]  # None removes the key.
Services = Mapping[str, object]  # Each encodes to what the operator expects.


class Claims(Struct, frozen=True):
    """What is true of the node now, and so may be written to the state Secret."""

    device_id: str | None = None
    in_service: Node | None = None  # It runs, its login is stored, and its rules are in.
    ingress: Services | None = None
    egress: Services | None = None
    https_endpoint: str | None = None
    flags_record: bytes | None = None
    serve_bytes: int | None = None  # What tailscaled needs of the Secret for its serve config, if that is ours.


class Usage(Struct, frozen=True):
    """The bytes that the Secret held beside the status, when it was last read."""

    serve_bytes: int = 0
    other_bytes: int = 0

    def room_bytes(self, wanted_serve_bytes: int | None) -> int:
        """Return the room for the status. The serve config comes first, unless it could not fit in any case."""
        left = _USABLE_BYTES - self.other_bytes
        if wanted_serve_bytes is not None and wanted_serve_bytes <= left:
            return left - wanted_serve_bytes
        return max(0, left - self.serve_bytes)


class SecretPlan(Struct, frozen=True):
    claims: Claims
    fields: Patch
    left_out: Mapping[str, list[str]]  # The services of each kind whose status does not fit.


def measure(stored: Mapping[str, bytes]) -> Usage:
    sizes = {key: len(value) for key, value in stored.items() if key not in (INGRESS_STATUS, EGRESS_STATUS)}
    serve_bytes = sum(size for key, size in sizes.items() if key.startswith("_serve"))
    return Usage(serve_bytes, sum(sizes.values()) - serve_bytes)


def pod_fields(settings: Settings, capability: int) -> dict[str, bytes | None]:
    fields: dict[str, bytes | None] = {"tailscale_capver": str(capability).encode()}
    if settings.pod_uid:
        fields["pod_uid"] = settings.pod_uid.encode()
    return fields


def plan_reset(settings: Settings, capability: int, stored: Mapping[str, bytes], auth_key: str) -> Patch:
    """Plan the one patch that sets this Pod's UID and removes the last Pod's claims. `device_id` stays."""
    patch = pod_fields(settings, capability) | dict.fromkeys((*_CLAIMS, *(stored.keys() & _OF_ONE_RUN)))
    if auth_key and stored.get(REISSUE_MARKER, auth_key.encode()) != auth_key.encode():
        patch[REISSUE_MARKER] = None
    return patch


def plan_secret(settings: Settings, capability: int, claims: Claims, usage: Usage) -> SecretPlan:
    fields = pod_fields(settings, capability) | dict.fromkeys(_CLAIMS)
    if claims.device_id:
        fields["device_id"] = claims.device_id.encode()
    # Operator Pods have no probes, so these two keys are the only way to say that the node is down.
    if node := claims.in_service:
        fields["device_fqdn"] = node.fqdn.encode()
        fields["device_ips"] = msgspec.json.encode(node.addresses)
    if claims.https_endpoint:
        fields["https_endpoint"] = claims.https_endpoint.encode()
    fields[FLAGS_RECORD] = claims.flags_record
    room_bytes = usage.room_bytes(claims.serve_bytes)
    left_out: dict[str, list[str]] = {}
    for kind, key, services, encode in (
        ("ingress", INGRESS_STATUS, claims.ingress, ingress_status),
        ("egress", EGRESS_STATUS, claims.egress, egress_status),
    ):
        if services is not None:
            status, names = encode(services, settings.pod_ips, room_bytes)
            fields[key] = status
            room_bytes -= len(status)
            if names:
                left_out[kind] = names
    return SecretPlan(claims, fields, left_out)


def plan_forget_identity(stored: Mapping[str, bytes]) -> Patch:
    """Plan the removal of the login of a device that the operator has deleted, once a new auth key is there."""
    keys = [REISSUE_MARKER, "device_id", "device_fqdn", "device_ips", *LOGIN_KEYS]
    if profile := profile_key(stored):
        keys.append(profile)
    return dict.fromkeys(keys)


def _pod_fields(pod_ips: tuple[Address, ...]) -> dict[str, Address]:
    return {f"podIPv{each}": address for each in (4, 6) if (address := of_family(pod_ips, each))}


def ingress_status(services: Services, pod_ips: tuple[Address, ...], room_bytes: int) -> tuple[bytes, list[str]]:
    pod = _pod_fields(pod_ips)
    return _fit(services, lambda claimed: {"configs": claimed, **pod} if claimed else pod, room_bytes)


def egress_status(services: Services, pod_ips: tuple[Address, ...], room_bytes: int) -> tuple[bytes, list[str]]:
    pod = {"podIPv4": "", **_pod_fields(pod_ips)}
    return _fit(services, lambda claimed: {**pod, "services": claimed or None}, room_bytes)


def _fit(services: Services, document: Callable[[Services], object], room_bytes: int) -> tuple[bytes, list[str]]:
    """Return the status and the names left out of it. With no status, the operator would withdraw every service."""
    claimed = dict(services)
    left_out = []
    encoded = msgspec.json.encode(document(claimed))
    excess = len(encoded) - room_bytes
    while excess > 0 and claimed:
        name, service = claimed.popitem()
        left_out.append(name)
        excess -= len(msgspec.json.encode({name: service})) - 1  # Less two braces, plus one comma.
    return (msgspec.json.encode(document(claimed)) if left_out else encoded), left_out[::-1]
