"""The one thing that we read in a certificate: from when until when it is valid."""

import binascii
import re
from datetime import UTC, datetime


def validity(pem: bytes) -> tuple[float, float] | None:
    """Unix times, of the first certificate. An X.509 library would cost more memory than all of our code."""
    block = re.search(rb"-----BEGIN CERTIFICATE-----([^-]*)-----END", pem)
    if not block:
        return None
    try:
        certificate = _elements(binascii.a2b_base64(block[1]))[0][1]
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
    elements, at = [], 0
    while at < len(der):
        tag, length, at = der[at], der[at + 1], at + 2
        if length >= 0x80:
            width = length - 0x80
            length, at = int.from_bytes(der[at : at + width]), at + width
        elements.append((tag, der[at : at + length]))
        at += length
    return elements
