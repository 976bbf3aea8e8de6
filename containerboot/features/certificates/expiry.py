"""When the certificates that tailscaled has stored end. Asking tailscaled itself would order those that it lacks."""

import asyncio
import binascii
import os
import re
from collections.abc import Mapping, Set
from contextlib import suppress
from datetime import UTC, datetime

from containerboot.base.errors import Refused
from containerboot.base.files import read_file


def expiries_in(stored: Mapping[str, bytes], domains: Set[str]) -> dict[str, float]:
    """Return when each domain's certificate expires, from a Secret's keys or from files of the same names."""
    return {domain: valid[1] for domain in domains if (valid := validity(stored.get(f"{domain}.crt", b"")))}


async def expiries_under(state_dir: str, domains: Set[str]) -> dict[str, float]:
    def read() -> dict[str, bytes]:
        directory = os.path.join(state_dir, "certs")
        try:
            names = {f"{domain}.crt" for domain in domains}.intersection(os.listdir(directory))
            return {name: read_file(os.path.join(directory, name)) or b"" for name in names}
        except (OSError, Refused):  # There is none yet.
            return {}

    return expiries_in(await asyncio.to_thread(read), domains)


def expiry_of(path: str, domain: str) -> float:
    """Return when the certificate in a file expires, or 0 if there is none for this domain. This blocks."""
    with suppress(Refused, ValueError):
        pem = read_file(path) or b""
        # A name stands in a certificate as its length and its bytes, after the tag of a dNSName.
        if (valid := validity(pem)) and bytes([0x82, len(domain)]) + domain.encode() in _first_der(pem):
            return valid[1]
    return 0


def _first_der(pem: bytes) -> bytes:
    block = re.search(rb"-----BEGIN CERTIFICATE-----([^-]*)-----END", pem)
    return binascii.a2b_base64(block[1]) if block else b""


def validity(pem: bytes) -> tuple[float, float] | None:
    """Return when the first certificate begins and ends, in Unix time. `cryptography` would add 13 MiB for this."""
    try:
        certificate = _elements(_first_der(pem))[0][1]
        signed = _elements(_elements(certificate)[0][1])
        # RFC 5280: an optional version (tag A0), then serial, signature algorithm, issuer and validity.
        (_, start), (_, end) = _elements([content for tag, content in signed if tag != 0xA0][3])
        return _time(start.decode()), _time(end.decode())
    except (IndexError, ValueError):
        return None


def _time(text: str) -> float:
    if len(text) == len("YYMMDDHHMMSSZ"):
        text = ("20" if text < "50" else "19") + text
    return datetime.strptime(text, "%Y%m%d%H%M%SZ").replace(tzinfo=UTC).timestamp()


def _elements(der: bytes) -> list[tuple[int, bytes]]:
    elements = []
    at = 0
    while at < len(der):
        tag = der[at]
        length = der[at + 1]
        at = at + 2
        if length >= 0x80:
            width = length - 0x80
            length = int.from_bytes(der[at : at + width])
            at = at + width
        elements.append((tag, der[at : at + length]))
        at += length
    return elements
