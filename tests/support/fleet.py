"""`fleet` against the lab's API server, and the objects that it reads."""

import base64
import json
import subprocess

from tests.lab.container import CONTROL


def fleet(namespace, *argv, **options):
    return on_a_workstation(namespace, "fleet", *argv, **options)


def why(namespace, *argv, **options):
    return on_a_workstation(namespace, "why", *argv, **options)


def on_a_workstation(namespace, *argv, token=None, env=None, on=None, program=CONTROL):
    """`on` is the host to run it on, in place of the bridge."""
    path = namespace.kubeconfig(*filter(None, [token]))
    command = [*(on or namespace.cluster.world).enter(), program, *map(str, argv)]
    env = {"KUBECONFIG": str(path), "PATH": namespace.cluster.world.path, **{k: str(v) for k, v in (env or {}).items()}}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)


def labelled(name, others):
    labels = {"tailscale.com/managed": "true", "tailscale.com/parent-resource-type": "ingress"}
    labels |= {"tailscale.com/parent-resource": name, "tailscale.com/parent-resource-ns": "apps"}
    return {"labels": labels | dict(others)}


def add_proxy(namespace, name, labels=()):
    """Make a running Pod and its state Secret, of about the size that the operator's have. Return the Pod's UID."""
    env = [{"name": variable, "value": name} for variable in ("TS_KUBE_SECRET", *(f"OTHER_{n}" for n in range(12)))]
    metadata, spec = (
        {"name": f"{name}-0", **labelled(name, labels)},
        {"containers": [{"name": "ts", "image": "ours", "env": env}]},
    )
    call = namespace.cluster.call
    if namespace.cluster.request("GET", f"{namespace.path}/serviceaccounts/default").status == 404:
        namespace.create("serviceaccounts", "default")
    uid = call("POST", f"{namespace.path}/pods", {"metadata": metadata, "spec": spec})["metadata"]["uid"]
    running = {
        "name": "ts",
        "image": "ours",
        "imageID": "docker-pullable://ours@sha256:01",
        "restartCount": 0,
        "ready": True,
        "state": {"running": {}},
    }
    call("PATCH", f"{namespace.path}/pods/{name}-0/status", {"status": {"containerStatuses": [running]}})
    stored = {
        "pod_uid": uid,
        "tailscale_capver": "142",
        "device_id": f"id-{name}",
        "device_fqdn": f"{name}.lab.ts.net.",
        "_machinekey": "privkey:",
    }
    stored |= {"containerboot_status": json.dumps({"version": "0.1.0", "pod_uid": uid}), "tls.key": "PRIVATE" * 1000}
    data = {key: base64.b64encode(value.encode()).decode() for key, value in stored.items()}
    call("POST", f"{namespace.path}/secrets", {"metadata": metadata, "data": data})
    return uid
