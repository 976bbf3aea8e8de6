"""A real kube-apiserver and etcd on the bridge. tests/engines adds the controllers and a node."""

import base64
import http.client
import json
import socket
import ssl
import threading
import time
from contextlib import contextmanager, suppress

from tests.lab import parts, traffic
from tests.lab.world import BRIDGE4, BRIDGE6, SPARING_CPU, end
from tests.support.waiting import eventually

ADMIN_TOKEN = "lab-admin"
SERVICE_RANGE = "10.43.0.0/16"
IDLE_SECONDS = 30  # The server closes an idle connection after 90 s.


def decode_secret(secret):
    return {key: base64.b64decode(text).decode() for key, text in (secret.get("data") or {}).items()}


def _encode(fields):
    return {key: None if text is None else base64.b64encode(text.encode()).decode() for key, text in fields.items()}


class Cluster:
    def __init__(self, world, *, has_node=False):
        self.world = world
        directory, programs = world.directory / "cluster", parts.kubernetes()
        directory.mkdir()
        key, tokens = directory / "accounts.key", directory / "tokens.csv"
        world.sh(f"openssl genrsa -out {key} 2048")
        tokens.write_text(f"{ADMIN_TOKEN},admin,admin,system:masters\n")
        self.ca, self.accounts_key = directory / "ca.crt", key
        # The certificate that it would make for itself lacks the bridge's IPv6 address. The CA has no keyUsage, as
        # MicroK8s made them: Go takes that, and Python 3.13 by default does not.
        world.sh(f"""
            cd {directory}
            issue="openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
            $issue -subj /CN=lab-ca -keyout ca.key -out ca.crt
            $issue -subj /CN=apiserver -CA ca.crt -CAkey ca.key -keyout serving.key -out serving.crt \\
                -addext basicConstraints=CA:false \\
                -addext subjectAltName=DNS:kubernetes.default.svc,IP:{BRIDGE4},IP:{BRIDGE6},IP:10.43.0.1
        """)
        self._tls, self._idle = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), []
        self._tls.load_verify_locations(self.ca)
        options = {
            "etcd-servers": "http://127.0.0.1:2379",
            "tls-cert-file": directory / "serving.crt",
            "tls-private-key-file": directory / "serving.key",
            "secure-port": 443,
            "advertise-address": BRIDGE4,
            "endpoint-reconciler-type": "none",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-account-issuer": "https://kubernetes.default.svc",
            "token-auth-file": tokens,
            "authorization-mode": "RBAC",
            "service-cluster-ip-range": SERVICE_RANGE,
            "allow-privileged": "true",
        }
        if has_node:  # Pods reach it through its Service, and it reaches the kubelet for `logs` and `exec`.
            options["endpoint-reconciler-type"], options["kubelet-preferred-address-types"] = "lease", "InternalIP"
            options["kubelet-client-certificate"] = options["tls-cert-file"]
            options["kubelet-client-key"] = options["tls-private-key-file"]
        else:
            options["enable-priority-and-fairness"] = "false"  # It costs CPU, and one test has the server to itself.
        etcd = ["--data-dir=/run/etcd", "--unsafe-no-fsync", "--listen-client-urls=http://127.0.0.1:2379"]
        etcd += ["--advertise-client-urls=http://127.0.0.1:2379", "--listen-peer-urls=http://127.0.0.1:2380"]
        arguments = [f"--{name}={value}" for name, value in options.items()]
        self._processes = [
            world.spawn([programs / "etcd", *etcd], directory / "etcd.log", SPARING_CPU),
            world.spawn([programs / "kube-apiserver", *arguments], directory / "apiserver.log", SPARING_CPU),
        ]
        eventually(lambda: self.request("GET", "/readyz").status == 200, 120, 0.25)

    def close(self):
        for _, client in self._idle:
            client.close()
        for process in self._processes:
            end(process)

    def _connect(self, timeout=30):
        plain = self.world.connect(BRIDGE4, 443, timeout=timeout)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self._tls.wrap_socket(plain, server_hostname="kubernetes.default.svc")

    def request(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {ADMIN_TOKEN}", "Content-Type": kind}
        client = self._client()
        try:
            reply = traffic.ask_on(client, method, path, None if body is None else json.dumps(body), headers)
        except OSError:
            client.close()
            raise
        self._idle.append((time.monotonic(), client))
        return reply

    def _client(self):
        """Tests ask again and again, and a handshake costs both sides more than a request does."""
        with suppress(IndexError):
            while True:
                since, client = self._idle.pop()
                if client.sock and time.monotonic() - since < IDLE_SECONDS:
                    return client
                client.close()
        client = http.client.HTTPConnection("lab")
        client.sock = self._connect()
        return client

    def call(self, method, path, body=None):
        reply = self.request(method, path, body)
        assert reply.status < 300, f"{method} {path}: {reply.text[:1000]}"
        return json.loads(reply.body)

    def get(self, path):
        return self.call("GET", path)

    @contextmanager
    def watch(self, path, each):
        """Call `each` with every version of the objects at `path`, starting with the present one."""
        client = http.client.HTTPConnection("lab")
        connection = client.sock = self._connect(timeout=600)
        client.request(
            "GET", f"{path}&watch=true&resourceVersion=0", headers={"Authorization": f"Bearer {ADMIN_TOKEN}"}
        )
        response = client.getresponse()

        def read():
            with suppress(OSError, ValueError, http.client.HTTPException):
                while line := response.readline():
                    each(json.loads(line)["object"])

        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        try:
            yield
        finally:
            socket.socket.shutdown(connection, socket.SHUT_RDWR)
            reader.join()
            client.close()


class Namespace:
    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name
        self.path = f"/api/v1/namespaces/{name}"
        if cluster.request("GET", self.path).status == 404:
            cluster.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})

    def create(self, resource, name, **fields):
        return self.cluster.call("POST", f"{self.path}/{resource}", {"metadata": {"name": name}, **fields})

    def grant(self, account, rules):
        rbac = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{self.name}"
        metadata = {"name": f"{account}-{self.cluster.world.number()}"}
        self.cluster.call("POST", f"{rbac}/roles", {"metadata": metadata, "rules": rules})
        subject = {"kind": "ServiceAccount", "name": account, "namespace": self.name}
        binding = {"metadata": metadata, "roleRef": {"kind": "Role", **metadata}, "subjects": [subject]}
        self.cluster.call("POST", f"{rbac}/rolebindings", binding)
        for rule in rules:
            attributes = {"namespace": self.name, "verb": rule["verbs"][0], "resource": rule["resources"][0]}
            attributes["name"] = rule.get("resourceNames", [""])[0]
            review = {
                "spec": {"user": f"system:serviceaccount:{self.name}:{account}", "resourceAttributes": attributes}
            }
            path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
            eventually(lambda path=path, review=review: self.cluster.call("POST", path, review)["status"]["allowed"])
        return f"{rbac}/roles/{metadata['name']}"

    def account_files(self, account):
        """What the kubelet mounts for a service account."""
        issued = self.cluster.call(
            "POST", f"{self.path}/serviceaccounts/{account}/token", {"spec": {"expirationSeconds": 86400}}
        )
        return {"token": issued["status"]["token"], "namespace": self.name, "ca.crt": self.cluster.ca.read_text()}

    def kubeconfig(self, token=ADMIN_TOKEN, namespace=None, **cluster_fields):
        """A file, as a person has on a workstation."""
        path = self.cluster.world.directory / f"kubeconfig-{self.cluster.world.number()}"
        server = {"server": f"https://{BRIDGE4}", "certificate-authority": str(self.cluster.ca), **cluster_fields}
        context = {"cluster": "lab", "user": "me", "namespace": namespace or self.name}
        document = {"apiVersion": "v1", "kind": "Config", "current-context": "lab"}
        document["clusters"], document["users"] = (
            [{"name": "lab", "cluster": server}],
            [{"name": "me", "user": {"token": token}}],
        )
        path.write_text(json.dumps(document | {"contexts": [{"name": "lab", "context": context}]}))
        return path

    def events(self):
        return self.cluster.get(f"{self.path}/events")["items"]


class Secret:
    def __init__(self, namespace, name):
        self._namespace, self.name = namespace, name
        self._path = f"{namespace.path}/secrets/{name}"

    def create(self, fields):
        self._namespace.create("secrets", self.name, data=_encode(fields))

    def patch(self, fields):
        self._namespace.cluster.call("PATCH", self._path, {"data": _encode(fields)})

    def read(self):
        return decode_secret(self._namespace.cluster.get(self._path))

    def __getitem__(self, key):
        return self.read()[key]

    def json(self, key):
        return json.loads(self[key])

    def watch(self, each):
        path = f"{self._namespace.path}/secrets?fieldSelector=metadata.name={self.name}"
        return self._namespace.cluster.watch(path, lambda secret: each(decode_secret(secret)))
