"""What a kubelet and the StatefulSet controller would do for the operator's Pods, with lab containers."""

import base64
import fnmatch
import json
import re
import threading

from tests.lab import parts
from tests.lab.container import OURS
from tests.lab.pod import SERVICE_ACCOUNT
from tests.lab.world import BRIDGE4

UPSTREAM_IMAGE = "tailscale:upstream"
_RESOURCES = {"Ingress": "ingresses", "IngressClass": "ingressclasses", "ProxyClass": "proxyclasses"}
_CLUSTER_WIDE = ("Namespace", "Cluster", "CustomResourceDefinition", "IngressClass", "PeerRelay", "Proxy")


def collection(document, namespace):
    kind, version = document["kind"], document["apiVersion"]
    root = "/api/v1" if version == "v1" else f"/apis/{version}"
    scope = "" if kind.startswith(_CLUSTER_WIDE) else f"/namespaces/{document['metadata'].get('namespace', namespace)}"
    return f"{root}{scope}/{_RESOURCES.get(kind, kind.lower() + 's')}"


def create(cluster, document, namespace):
    path = collection(document, namespace)
    cluster.call("POST", path, document)
    return f"{path}/{document['metadata']['name']}"


class RunningPod:
    """A Pod object with its first container running."""

    def __init__(self, lab, namespace, document, env=None, version=parts.NEW):
        self._namespace, self._cluster = namespace, namespace.cluster
        self.path = create(self._cluster, document, namespace.name)
        self.pod = pod = lab.pod(document["metadata"]["name"], version)
        ready = [{"type": "Ready", "status": "True"}]
        status = {"phase": "Running", "podIP": pod.ipv4, "podIPs": [{"ip": pod.ipv4}], "conditions": ready}
        self._object = self._cluster.call("PATCH", f"{self.path}/status", {"status": status})
        spec = self._object["spec"]
        self._spec = spec["containers"][0]
        self.image, self._starts, self.is_outdated = self._spec["image"], 0, False
        pod.volume(SERVICE_ACCOUNT).set(namespace.account_files(spec["serviceAccountName"]))
        sources = {volume["name"]: volume for volume in spec["volumes"] if "projected" not in volume}
        mounts = [mount for mount in self._spec["volumeMounts"] if mount["name"] in sources]
        self._volumes = [(pod.volume(mount["mountPath"]), sources[mount["name"]]) for mount in mounts]
        self.project_volumes()
        pod.env |= {
            "KUBERNETES_SERVICE_HOST": BRIDGE4,
            "KUBERNETES_SERVICE_PORT_HTTPS": "443",
            "KUBERNETES_SERVICE_PORT": "443",
        }
        pod.env |= self._environment() | (env or {})
        self.init_images = [init["image"] for init in spec.get("initContainers", [])]
        for init in spec.get("initContainers", []):
            assert pod.run(*init["command"], *init["args"]).wait() == 0

    def start(self, program=None):
        self.container = self.pod.run(program or (self.pod.upstream if self.image == UPSTREAM_IMAGE else OURS))
        self._starts += 1
        self.report({"running": {}})
        return self

    def report(self, state):
        """As the kubelet does."""
        status = {"name": self._spec["name"], "image": self.image, "imageID": "", "restartCount": self._starts - 1}
        status |= {"state": state, "ready": "running" in state}
        self._cluster.call("PATCH", f"{self.path}/status", {"status": {"containerStatuses": [status]}})

    def _environment(self):
        env = {}
        for variable in self._spec["env"]:
            if field := variable.get("valueFrom", {}).get("fieldRef"):
                section, key = field["fieldPath"].split(".")
                value = self.pod.ipv4 if key == "podIPs" else self._object[section][key]
            else:
                value = re.sub(r"\$\((\w+)\)", lambda name: env.get(name[1], name[0]), variable.get("value", ""))
            env[variable["name"]] = value
        return env

    def project_volumes(self):
        for volume, source in self._volumes:
            reference = source.get("secret") or source["configMap"]
            where = f"secrets/{reference['secretName']}" if "secret" in source else f"configmaps/{reference['name']}"
            stored = json.loads(self._cluster.request("GET", f"{self._namespace.path}/{where}").body)
            encoded = stored.get("data" if "secret" in source else "binaryData", {})
            files = {key: base64.b64decode(text) for key, text in encoded.items()}
            if "configMap" in source:
                files |= stored.get("data", {})
            if "items" in reference:
                files = {item["path"]: files[item["key"]] for item in reference["items"] if item["key"] in files}
            files |= {name: self._with_control(files[name]) for name in fnmatch.filter(files, "cap-*.hujson")}
            if files != volume.files:
                volume.set(files)

    def _with_control(self, config):
        """The operator leaves its login server out of a PeerRelay's config, which would mean Tailscale's own."""
        fields = json.loads(config)
        return config if fields.get("ServerURL") else json.dumps(fields | {"ServerURL": self.pod.lab.control.url})


class StatefulSets:
    """Keeps each replica running, and rolls them one by one, last first, when the image changes."""

    def __init__(self, lab, namespace, version):
        self._lab, self._namespace, self._version = lab, namespace, version
        self.replicas, self.exit_codes = {}, []
        self.backing_off = set()  # The names of those that are not started again after a crash.
        self._stopping, self._failure = None, None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self):
        self._stop.set()
        self._thread.join()
        if self._failure:
            raise self._failure

    def restart(self):
        """As `kubectl rollout restart` does. Returns the test for when it is over."""
        old = list(self.replicas.values())
        for replica in old:
            replica.is_outdated = True
        return lambda: not set(old) & set(self.replicas.values())

    def _run(self):
        try:
            while not self._stop.wait(0.5):
                for owner in self._namespace.cluster.get(
                    f"/apis/apps/v1/namespaces/{self._namespace.name}/statefulsets"
                )["items"]:
                    for ordinal in reversed(range(owner["spec"]["replicas"])):
                        owner["spec"]["template"]["metadata"]["labels"]["apps.kubernetes.io/pod-index"] = str(ordinal)
                        self._keep(f"{owner['metadata']['name']}-{ordinal}", owner["spec"]["template"])
        except Exception as error:
            self._failure = error

    def _keep(self, name, template):
        replica = self.replicas.get(name)
        if replica and not replica.container.is_running and name in self.backing_off:
            replica.report({"waiting": {"reason": "CrashLoopBackOff"}})
            return
        if replica and not replica.container.is_running:
            self.exit_codes.append(replica.container.wait())
            if self._stopping != name:
                replica.start()
                return
            self._namespace.cluster.call("DELETE", f"{replica.path}?gracePeriodSeconds=0")
            replica = self._stopping = None
        if replica is None:
            document = {
                "apiVersion": "v1",
                "kind": "Pod",
                **template,
                "metadata": template["metadata"] | {"name": name},
            }
            self.replicas[name] = RunningPod(self._lab, self._namespace, document, version=self._version).start()
            return
        replica.project_volumes()
        # These Pods have no probes, so the next one goes as soon as the last one's container has started.
        is_outdated = replica.is_outdated or replica.image != template["spec"]["containers"][0]["image"]
        if is_outdated and not self._stopping:
            self._stopping = name
            replica.container.signal()


def start_operator(lab, namespace, documents, version):
    (deployment,) = (document for document in documents if document["kind"] == "Deployment")
    template = deployment["spec"]["template"]
    credential = lab.directory / "operator-credential"
    credential.write_text("lab")
    env = {
        "OPERATOR_LOGIN_SERVER": lab.control.url,
        "PROXY_IMAGE": UPSTREAM_IMAGE,
        "CLIENT_ID_FILE": credential,
        "CLIENT_SECRET_FILE": credential,
        "HOME": "/tmp",
    }
    document = {"apiVersion": "v1", "kind": "Pod", **template, "metadata": template["metadata"] | {"name": "operator"}}
    return RunningPod(lab, namespace, document, env, version).start(parts.operator(version))
