"""The ingress and egress files of a ProxyGroup. A bad entry is set aside and never harms the others."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from msgspec import Struct

from containerboot.base import limits
from containerboot.base.addresses import Address, family, parse_address
from containerboot.base.documents import Fields, as_object, parse_document, type_name
from containerboot.base.errors import Refused, shown

S = TypeVar("S")

PROTOCOLS = ("tcp", "udp", "sctp")
_INGRESS = Fields(("IPv4Mapping", "IPv6Mapping"))
_MAPPING = Fields(("TailscaleServiceIP", "ClusterIP"))
_EGRESS = Fields(("healthCheckEndpoint", "tailnetTarget", "ports"))
_TARGET = Fields(("ip", "fqdn"))
_PORT = Fields(("protocol", "matchPort", "targetPort"))


class Services(Struct, Generic[S], frozen=True):
    good: Mapping[str, S]
    bad: Mapping[str, str]  # Why each was set aside. A file with more than `limits.BAD_ENTRIES` is refused.
    written: Mapping[str, Any]


class AddressMapping(Struct, frozen=True, gc=False, rename={"service_ip": "TailscaleServiceIP", "to": "ClusterIP"}):
    service_ip: Address
    to: Address


class IngressService(
    Struct, frozen=True, gc=False, omit_defaults=True, rename={"v4": "IPv4Mapping", "v6": "IPv6Mapping"}
):
    v4: AddressMapping | None = None
    v6: AddressMapping | None = None


class Port(Struct, frozen=True, gc=False, rename="camel"):
    protocol: str
    match_port: int
    target_port: int


class TailnetTarget(Struct, frozen=True, gc=False):
    ip: str
    fqdn: str


class EgressService(Struct, frozen=True, gc=False):
    # The operator compares our echo of these two with its own text, so they stay as they were written.
    target: TailnetTarget
    ports: tuple[Port, ...]
    address: Address | None
    health_url: str


def parse_ingress(raw: bytes, last: Services[IngressService] | None = None) -> Services[IngressService]:
    return _parse_entries(raw, _ingress_service, last)


def parse_egress(raw: bytes, last: Services[EgressService] | None = None) -> Services[EgressService]:
    return _parse_entries(raw, _egress_service, last)


def _parse_entries(raw: bytes, parse: Callable[[Any], S], last: Services[S] | None) -> Services[S]:
    """Parse a file of services. A change usually touches one in thousands, so the others are taken from `last`."""
    good = {}
    bad = {}
    written = as_object(parse_document(raw), "the top level")
    for name, entry in written.items():
        try:
            good[name] = last.good[name] if last and name in last.good and last.written[name] == entry else parse(entry)
        except Refused as error:
            bad[name] = str(error)
        if len(bad) > limits.BAD_ENTRIES:
            first, why = next(iter(bad.items()))
            raise Refused(
                f"more than {limits.BAD_ENTRIES:,} of its entries are bad. The first is {shown(first)}: {why}"
            )
    return Services(good, bad, written)


def _ingress_service(entry: Any) -> IngressService:
    fields = _INGRESS.respell(entry, "the entry")
    service = IngressService(_mapping(fields, "IPv4Mapping", 4), _mapping(fields, "IPv6Mapping", 6))
    if not (service.v4 or service.v6):
        raise Refused("it has neither IPv4Mapping nor IPv6Mapping")
    return service


def _mapping(entry: dict[str, Any], name: str, wanted_family: int) -> AddressMapping | None:
    if entry.get(name) is None:
        return None
    fields = _MAPPING.respell(entry[name], name)
    mapping = AddressMapping(_address(fields, "TailscaleServiceIP"), _address(fields, "ClusterIP"))
    if not family(mapping.service_ip) == family(mapping.to) == wanted_family:
        raise Refused(f"its {name} holds an address that is not IPv{wanted_family}")
    return mapping


def _egress_service(entry: Any) -> EgressService:
    fields = _EGRESS.respell(entry, "the entry")
    target_fields = _TARGET.respell(fields.get("tailnetTarget"), "tailnetTarget")
    target = TailnetTarget(_text(target_fields, "ip"), _text(target_fields, "fqdn"))
    if not (target.ip or target.fqdn):
        raise Refused("its tailnetTarget has neither ip nor fqdn")
    listed = fields.get("ports")
    if not isinstance(listed, list) or not listed:
        raise Refused("it has no list of ports")
    ports = tuple(dict.fromkeys(map(_port, listed)))
    if len({(port.protocol.lower(), port.match_port) for port in ports}) < len(ports):
        raise Refused("it uses one matchPort twice")
    address = _address(target_fields, "ip") if target.ip else None
    return EgressService(target, ports, address, _text(fields, "healthCheckEndpoint"))


def _port(entry: Any) -> Port:
    fields = _PORT.respell(entry, "a port")
    protocol = _text(fields, "protocol")
    if protocol.lower() not in PROTOCOLS:
        raise Refused(f"a port's protocol is {shown(protocol) if protocol else 'missing'}, not TCP, UDP or SCTP")
    return Port(protocol, _port_number(fields, "matchPort"), _port_number(fields, "targetPort"))


def _port_number(fields: dict[str, Any], name: str) -> int:
    number = fields.get(name)
    if type(number) is not int or not 1 <= number <= 65535:
        raise Refused(
            f"its {name} is {'missing' if number is None else shown(number)}. Write a bare whole number from 1 to 65535"
        )
    return number


def _text(fields: dict[str, Any], name: str) -> str:
    value = fields.get(name)
    if value is not None and not isinstance(value, str):
        raise Refused(f"its {name} is {type_name(value)}, not text")
    return value or ""


def _address(fields: dict[str, Any], name: str) -> Address:
    text = _text(fields, name)
    try:
        return parse_address(text)
    except ValueError:
        raise Refused(f"its {name} is {shown(text) if text else 'missing'}, not an IP address") from None
