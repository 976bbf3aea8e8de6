"""A stand-in API server: access reviews, Secrets, their watches, and Events of one namespace, over TLS."""

import base64
import json
import socket
import ssl
import threading
from datetime import UTC, datetime, timedelta

from tests.fakes.certificates import self_signed
from tests.fakes.serving import Answer, Listener, speak_http

NAMESPACE = "tailscale"
SECRET_BYTES = 1024 * 1024


class TooLong(OSError):
    pass


class Secret:
    def __init__(self):
        self.history = []  # Every version that a watcher would have seen. The last is None while it does not exist.
        self._lock = threading.Lock()
        self.delete()

    @property
    def exists(self):
        return self.history[-1] is not None

    def read(self):
        return dict(self.history[-1] or {})

    def __getitem__(self, key):
        return self.read()[key]

    def json(self, key):
        return json.loads(self[key])

    def patch(self, fields):
        """None removes a key."""
        with self._lock:
            after = {key: value for key, value in (self.read() | fields).items() if value is not None}
            if sum(len(value.encode()) for value in after.values()) > SECRET_BYTES:
                raise TooLong(f"data: Too long: may not be more than {SECRET_BYTES} bytes")
            if after != self.history[-1]:
                self.history.append(after)

    def delete(self):
        self.history.append(None)


def _failure(status, message, headers=None):
    return Answer(status, {"kind": "Status", "status": "Failure", "message": message, "code": status}, headers)


class ApiServer:
    """Steer it by setting `token`, `allowed`, `refused_reasons` and `outage`. It hangs while a test holds `lock`."""

    def __init__(self, directory, secret_name, faults):
        self.secret_name, self.secret, self.events = secret_name, Secret(), {}
        self.secrets = {secret_name: self.secret}  # A test may add others, which can be read and watched.
        self._closed = threading.Event()
        self.token = "first-token"
        self.allowed = {"secrets": {"get", "update", "patch", "create"}, "events": {"create"}}
        self.refused_reasons = set()  # Of Events, as by an admission policy.
        self.outage = None  # An HTTP status to answer with, or "reset".
        self.turned_away, self.lock = 0, threading.Lock()
        certificate, key = self_signed("kubernetes.default.svc", datetime.now(UTC) + timedelta(days=1))
        self.ca = certificate.decode()
        (directory / "apiserver.pem").write_bytes(certificate + key)
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(directory / "apiserver.pem")
        self._listener = Listener(socket.create_server(("127.0.0.1", 0)), self._handle, faults)
        self.port = self._listener.address[1]

    def add_secret(self, name, fields):
        secret = Secret()
        secret.patch(fields)
        self.secrets[name] = secret
        return secret

    def close(self):
        self._closed.set()
        self._listener.close()

    def _handle(self, connection):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._tls.wrap_socket(connection.dup(), server_side=True) as secured:
            speak_http(self._answer)(secured)

    def _answer(self, request):
        with self.lock:
            outage = self.outage
        if outage:
            self.turned_away += 1
            if outage == "reset":
                raise ConnectionResetError
            return _failure(outage, "the server is unable to handle the request")
        if request.headers["Authorization"].split()[1:] != [self.token]:
            return _failure(401, "Unauthorized")
        body = json.loads(request.body or "null")
        if request.path == "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews":
            asked = body["spec"]["resourceAttributes"]
            allowed = asked["namespace"] == NAMESPACE and asked["verb"] in self.allowed[asked["resource"]]
            return Answer(201, body | {"status": {"allowed": allowed}})
        resource, _, name = request.path.removeprefix(f"/api/v1/namespaces/{NAMESPACE}/").partition("/")
        verb = {"GET": "get", "PATCH": "patch", "POST": "create", "PUT": "update"}[request.method]
        if request.query.get("watch"):
            verb, name = "watch", request.query["fieldSelector"].removeprefix("metadata.name=")
        if verb not in self.allowed.get(resource, ()):
            return _failure(403, f'{resource} "{name}" is forbidden: this user cannot {verb} it')
        if resource == "events" and body["reason"] in self.refused_reasons:
            self.turned_away += 1
            return _failure(403, "a policy denied the request")
        if resource == "events":
            is_new = self.events.setdefault(body["metadata"]["name"], body) is body
            return Answer(201, body) if is_new else _failure(409, "the event already exists")
        if name not in self.secrets or not self.secrets[name].exists:
            return _failure(404, f'secrets "{name}" not found')
        if verb == "watch":
            return Answer(200, self._watch(name))
        if verb == "patch" and name == self.secret_name:
            return self._patch(request, body)
        assert verb == "get", f"an entrypoint has no reason to {verb} the Secret {name}"
        return Answer(200, self._object(name))

    def _object(self, name):
        secret = self.secrets[name]
        metadata = {"name": name, "resourceVersion": str(len(secret.history))}
        data = {key: base64.b64encode(value.encode()).decode() for key, value in secret.read().items()}
        return {"kind": "Secret", "metadata": metadata} | ({"data": data} if data else {})

    def _watch(self, name):
        sent = None
        while not self._closed.wait(0.02):
            if (newest := self._object(name)) != sent:
                yield {"type": "MODIFIED" if sent else "ADDED", "object": newest}
                sent = newest

    def _patch(self, request, body):
        if not request.headers["Content-Type"].endswith("merge-patch+json"):
            return _failure(415, "the body of the request was in an unknown format")
        try:
            self.secret.patch({key: text and base64.b64decode(text).decode() for key, text in body["data"].items()})
        except TooLong as error:
            return _failure(422, f'Secret "{self.secret_name}" is invalid: {error}')
        return Answer(200, self._object(self.secret_name))
