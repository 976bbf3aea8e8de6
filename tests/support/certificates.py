"""Certificates of a chosen age."""

from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


def ending_in(days_left, domain, ca):
    """A TLS Secret's fields. Whoever trusts the lab's CA trusts this too."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={domain}")
    start, end = (datetime.now(UTC) + timedelta(days=days) for days in (days_left - 90, days_left))
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), 1, start.replace(tzinfo=None), end.replace(tzinfo=None)
    )
    certificate = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(domain)]), False).sign(key, SHA256())
    with open(ca.env["SSL_CERT_FILE"], "ab") as trusted:
        trusted.write(certificate.public_bytes(Encoding.PEM))
    return {
        "tls.crt": certificate.public_bytes(Encoding.PEM).decode(),
        "tls.key": key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption()).decode(),
    }
