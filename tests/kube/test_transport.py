"""Which API servers are trusted, and how long one can hold a call."""

import socket
import ssl
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from kubernetes.client.configuration import Configuration

from containerboot.base.errors import Transient
from containerboot.kube.transport import rest_client, send
from tests.fakes.serving import Answer, Listener, speak_http

PEM = serialization.Encoding.PEM
BUSY = speak_http(lambda request: Answer(429, {}, {"Retry-After": "7"}))


def issue(name, issuer=None, *, key=None, is_ca=True, days=1):
    """A (certificate, key) with no keyUsage and no key identifiers."""
    key, now = key or ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    signer, signing_key = (issuer[0].subject, issuer[1]) if issuer else (subject, key)
    times = now - timedelta(days=9), now + timedelta(days=days)
    builder = x509.CertificateBuilder(signer, subject, key.public_key(), x509.random_serial_number(), *times)
    extension = x509.BasicConstraints(True, None) if is_ca else x509.SubjectAlternativeName([x509.DNSName(name)])
    return builder.add_extension(extension, critical=False).sign(signing_key, hashes.SHA256()), key


@pytest.fixture
def ask(tmp_path):
    def ask(trusted, issuer, name="localhost", speak=BUSY, seconds=5, **options):
        certificate, key = issue(name, issuer, is_ca=False, **options)
        private = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        (tmp_path / "server.pem").write_bytes(certificate.public_bytes(PEM) + private)
        (tmp_path / "ca.crt").write_bytes(trusted[0].public_bytes(PEM))
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.set_ciphers("DEFAULT:@SECLEVEL=0")
        tls.load_cert_chain(tmp_path / "server.pem")

        def handle(connection):
            with tls.wrap_socket(connection.dup(), server_side=True) as secured:
                speak(secured)

        with closing(Listener(socket.create_server(("127.0.0.1", 0)), handle, [])) as server:
            configuration = Configuration(host=f"https://localhost:{server.address[1]}")
            configuration.ssl_ca_cert = str(tmp_path / "ca.crt")
            client = rest_client(configuration)
            with closing(client):
                return send(client, "GET", configuration.host, {}, None, (5, seconds))

    return ask


@pytest.mark.parametrize(
    "ca",
    [issue("plain"), issue("intermediate", issue("root")), issue("old", key=rsa.generate_private_key(65537, 1024))],
    ids=["no keyUsage", "an intermediate alone", "RSA 1024"],
)
def test_a_ca_that_go_trusts_is_trusted(ask, ca):
    assert ask(ca, ca) == (429, "7", b"{}")


def test_the_chain_the_name_and_the_dates_are_still_verified(ask):
    ca = issue("ca")
    with pytest.raises(Transient, match="certificate verify failed"):
        ask(ca, issue("ca"))
    with pytest.raises(Transient, match=r"not valid for 'localhost'|doesn't match"):
        ask(ca, ca, "other.example")
    with pytest.raises(Transient, match="certificate has expired"):
        ask(ca, ca, days=-1)


@pytest.mark.parametrize("head", [b"HTTP/1.1 200 OK\r\nA: ", b"HTTP/1.1 200 OK\r\nContent-Length: 600\r\n\r\n"])
def test_a_server_that_trickles_is_given_up(ask, head):
    def trickle(connection):
        connection.sendall(head)
        for _ in range(600):
            connection.sendall(b"x")
            time.sleep(0.05)

    ca = issue("ca")
    with pytest.raises(Transient, match="timed out"):
        ask(ca, ca, speak=trickle, seconds=0.5)
