"""A test CA: Pebble, behind a relay that adds what tailscaled needs and can refuse a domain."""

import base64
import json
import ssl
from collections import Counter
from datetime import timedelta
from functools import partial
from http.server import BaseHTTPRequestHandler

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from tests.lab import parts, traffic
from tests.lab.tls_server import TlsServer
from tests.lab.world import BRIDGE4, end
from tests.support.waiting import eventually


class _Relay(BaseHTTPRequestHandler):
    def relay(self):
        ca = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/order-plz":
            payload = json.loads(base64.urlsafe_b64decode(json.loads(body)["payload"] + "=="))
            domain = payload["identifiers"][0]["value"]
            ca.orders[domain] += 1
            if domain in ca.refused:
                problem = {"type": "urn:ietf:params:acme:error:rejectedIdentifier", "detail": "the test CA says no"}
                return self.answer(400, [("Content-Type", "application/problem+json")], json.dumps(problem).encode())
        reply = ca.ask(self.command, self.path, body, dict(self.headers))
        headers = [pair for pair in reply.headers.items() if pair[0] not in ("Content-Length", "Transfer-Encoding")]
        if self.path.startswith("/chalZ/") and b"with status valid" in reply.body:
            # tailscaled accepts a reused authorization's challenge again, which Pebble refuses.
            nonce = [pair for pair in headers if pair[0] == "Replay-Nonce"]
            return self.answer(200, nonce, json.dumps({"type": "dns-01", "status": "valid"}).encode())
        if self.path.startswith("/finalize-order/"):
            headers.append(("Location", f"https://{self.headers['Host']}/my-order/{self.path.rpartition('/')[2]}"))
        is_chain = self.path.startswith("/certZ/") and reply.status == 200
        return self.answer(reply.status, headers, ca.backdate(reply.body) if is_chain else reply.body)

    do_GET = do_HEAD = do_POST = relay

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in [*headers, ("Content-Length", len(body))]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


class CertificateAuthority:
    def __init__(self, lab):
        self._world = world = lab.world
        self.orders, self.refused = Counter(), set()
        self._port, self._admin_port, relay_port = (20_000 + world.number() for _ in range(3))
        self._certificate, key, config = (lab.directory / name for name in ("ca.crt", "ca.key", "pebble.json"))
        world.sh(
            f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=lab -days 2"
            f" -addext subjectAltName=IP:{BRIDGE4} -keyout {key} -out {self._certificate}"
        )
        addresses = {
            "listenAddress": f"{BRIDGE4}:{self._port}",
            "managementListenAddress": f"{BRIDGE4}:{self._admin_port}",
        }
        config.write_text(
            json.dumps({"pebble": {**addresses, "certificate": str(self._certificate), "privateKey": str(key)}})
        )
        lenient = {"PEBBLE_VA_ALWAYS_VALID": "1", "PEBBLE_VA_NOSLEEP": "1", "PEBBLE_WFE_NONCEREJECT": "0"}
        lenient["PEBBLE_AUTHZREUSE"] = "100"  # At 0 it still reuses one authorization in a hundred.
        self._process = world.spawn([parts.pebble(), "-config", config], lab.directory / "pebble.log", lenient)
        self.root = eventually(lambda: self.ask("GET", "/roots/0", port=self._admin_port).text)

        self._relay = TlsServer(world, relay_port, self._certificate, key, partial(_Relay, server=self))
        self.outage = partial(world.outage, relay_port)
        trusted = lab.directory / "trusted.crt"
        trusted.write_text(self._certificate.read_text() + self.root)
        self.env = {"TS_DEBUG_ACME_DIRECTORY_URL": f"https://{BRIDGE4}:{relay_port}/dir", "SSL_CERT_FILE": str(trusted)}

    def ask(self, method, path, body=None, headers=None, port=None):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(self._certificate)
        connection = context.wrap_socket(
            self._world.connect(BRIDGE4, port or self._port, timeout=20), server_hostname=BRIDGE4
        )
        return traffic.exchange(connection, method, path, body, headers)

    def backdate(self, chain):
        """By an hour, as Let's Encrypt does. Else tailscaled finds it not yet valid for a request that was waiting."""
        leaf, *issuers = x509.load_pem_x509_certificates(chain)
        key = self.ask("GET", "/intermediate-keys/0", port=self._admin_port).body
        again = x509.CertificateBuilder(
            leaf.issuer,
            leaf.subject,
            leaf.public_key(),
            leaf.serial_number,
            (leaf.not_valid_before_utc - timedelta(hours=1)).replace(tzinfo=None),
            leaf.not_valid_after_utc.replace(tzinfo=None),
            list(leaf.extensions),
        ).sign(serialization.load_pem_private_key(key, None), hashes.SHA256())
        return b"".join(each.public_bytes(serialization.Encoding.PEM) for each in (again, *issuers))

    def fetch(self, network, address, domain, port=443, path="/"):
        """A page over HTTPS, trusting only this CA."""
        context = ssl.create_default_context(cadata=self.root)
        connection = context.wrap_socket(network.connect(address, port, timeout=10), server_hostname=domain)
        return traffic.exchange(connection, "GET", path, headers={"Host": domain}).text

    def close(self):
        self._relay.close()
        end(self._process)
