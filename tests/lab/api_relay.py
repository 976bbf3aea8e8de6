"""A relay in front of the real API server, for the answers that it cannot be made to give."""

import json
import time
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple

from tests.lab import traffic
from tests.lab.tls_server import TlsServer
from tests.lab.world import BRIDGE4


class Call(NamedTuple):
    at: float
    method: str
    body: str
    is_ours: bool  # Otherwise it is tailscaled's.
    path: str


class _Handler(BaseHTTPRequestHandler):
    def relay(self):
        relay = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        call = Call(
            time.monotonic(),
            self.command,
            body.decode(),
            self.headers["User-Agent"].startswith("containerboot/"),
            self.path,
        )
        relay.calls.append(call)
        if fault := relay.fault(call):
            status, headers, *given = fault
            message = f"the relay turns away {self.headers['Authorization']}"
            answer = json.dumps({"kind": "Status", "status": "Failure", "code": status, "message": message}).encode()
            answer = given[0].encode() if given else answer
        else:
            sent = {name: value for name, value in self.headers.items() if name != "Accept-Encoding"}
            if "watch=true" in self.path:
                return self.relay_watch(call, sent)
            status, _, answer = traffic.exchange(relay.connect(), self.command, self.path, body, sent)
            headers = {}
            relay.answers.append((call, status))
        self.send_response_only(status)
        for name, value in {**headers, "Content-Type": "application/json", "Content-Length": len(answer)}.items():
            self.send_header(name, value)
        self.end_headers()
        return self.wfile.write(answer)

    def relay_watch(self, call, headers):
        """Once it has been idle for long enough, it is cut in the middle of its body, as a load balancer does."""
        with closing(HTTPConnection("lab")) as upstream, suppress(OSError, HTTPException):
            connection = upstream.sock = self.server.connect()
            upstream.request("GET", self.path, headers=headers)
            response = upstream.getresponse()
            connection.settimeout(self.server.idle_seconds)
            self.server.answers.append((call, response.status))
            self.wfile.write(b"HTTP/1.1 %d -\r\nTransfer-Encoding: chunked\r\n\r\n" % response.status)
            for line in response:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(line), line))

    do_GET = do_POST = do_PUT = do_PATCH = relay


class ApiRelay:
    def __init__(self, lab, pod):
        """Set `fault` to a function from a Call to None, or to a status, headers and perhaps a body."""
        self.calls, self.fault, self.connect = [], lambda call: None, lab.namespace.cluster._connect
        self.answers, self.idle_seconds = [], 60  # The first has each call that was passed on, with its status.
        certificate, key, port = pod.directory / "relay.crt", pod.directory / "relay.key", 30_000 + lab.world.number()
        self.port = port
        lab.world.sh(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=relay -days 2"
            f" -addext subjectAltName=IP:{BRIDGE4} -keyout {key} -out {certificate}"
        )
        pod.account_volume.put("ca.crt", certificate.read_text())
        pod.env |= {"TS_KUBERNETES_READ_API_SERVER_ADDRESS_FROM_ENV": "true", "KUBERNETES_SERVICE_PORT_HTTPS": port}
        self.close = TlsServer(lab.world, port, certificate, key, partial(_Handler, server=self)).close
