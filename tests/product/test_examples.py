"""The Kubernetes sidecar in examples/, run as written."""

import yaml

from tests.lab import parts
from tests.lab.cluster import Secret
from tests.lab.container import AS_USER_1000
from tests.lab.tailnet import AUTH_KEY
from tests.lab.traffic import Backend, tcp_name
from tests.lab.workloads import RunningPod, create
from tests.support.waiting import eventually

EXAMPLES = parts.CHECKOUT / "examples"


def test_the_kubernetes_sidecar_runs_with_its_own_role(lab):
    *access, document = yaml.safe_load_all((EXAMPLES / "sidecar.yaml").read_text())
    for each in access:
        create(lab.namespace.cluster, each, lab.namespace.name)
    secret = Secret(lab.namespace, "app-tailscale")
    secret.create({"authkey": AUTH_KEY})
    lab.control.policy(AuthKey=AUTH_KEY)
    client = lab.node()
    pod = RunningPod(lab, lab.namespace, document, {"TS_EXTRA_ARGS": f"--login-server={lab.control.url}"}).pod
    lab.own(Backend(pod, "app", ["127.0.0.1"]))
    container = pod.start(wrap=AS_USER_1000)

    eventually(lambda: tcp_name(client, pod.device.ipv4) == "app")
    assert container.get("/healthz").status == 200
    assert "authkey" not in secret.read()
