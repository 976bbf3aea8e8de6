"""The ingress and egress status that the operator reads in the state Secret."""

from collections.abc import Callable, Mapping

import msgspec

from containerboot.base.addresses import Address, of_family

Services = Mapping[str, object]  # Each encodes to what the operator expects.


def _pod_fields(pod_ips: tuple[Address, ...]) -> dict[str, Address]:
    return {f"podIPv{each}": address for each in (4, 6) if (address := of_family(pod_ips, each))}


def ingress_status(services: Services, pod_ips: tuple[Address, ...], room_bytes: int) -> tuple[bytes, list[str]]:
    pod = _pod_fields(pod_ips)
    return _fit(services, lambda claimed: {"configs": claimed, **pod} if claimed else pod, room_bytes)


def egress_status(services: Services, pod_ips: tuple[Address, ...], room_bytes: int) -> tuple[bytes, list[str]]:
    pod = {"podIPv4": "", **_pod_fields(pod_ips)}
    return _fit(services, lambda claimed: {**pod, "services": claimed or None}, room_bytes)


def _fit(services: Services, document: Callable[[Services], object], room_bytes: int) -> tuple[bytes, list[str]]:
    """The status and the names left out of it. With no status at all, the operator would withdraw every service."""
    claimed, left_out = dict(services), []
    encoded = msgspec.json.encode(document(claimed))
    excess = len(encoded) - room_bytes
    while excess > 0 and claimed:
        name, service = claimed.popitem()
        left_out.append(name)
        excess -= len(msgspec.json.encode({name: service})) - 1  # Less two braces, plus one comma.
    return (msgspec.json.encode(document(claimed)) if left_out else encoded), left_out[::-1]
