"""`make demo`: an operator-style proxy Pod from a stale Secret to a fetched page, with no account and no cluster."""

import sys
from contextlib import closing

from tests.lab import parts
from tests.lab.cluster import Cluster
from tests.lab.container import CONTROL
from tests.lab.lab import Lab
from tests.lab.traffic import PORT, tcp_name
from tests.lab.world import World
from tests.support.waiting import eventually

STALE = {
    "pod_uid": "uid-of-the-old-pod",
    "device_id": "id-of-the-old-device",
    "device_fqdn": "old.example.ts.net.",
    "device_ips": '["100.64.9.9"]',
}


def heading(text):
    print(f"\n== {text}", flush=True)


def show_change(before, after):
    """tailscaled's own keys hold private keys, so only their names are shown."""
    changes = []
    for key in sorted(before.keys() | after.keys()):
        if key not in after:
            changes.append(f"- {key}")
        elif before.get(key) != after[key]:
            changes.append(f"+ {key}" + (" (tailscaled)" if key.startswith(("_", "profile-")) else f" = {after[key]}"))
    print("  " + "\n  ".join(changes) + "\n", flush=True)


def demo(lab):
    heading("Starting a control server, a backend and a second tailnet node")
    backend, client = lab.backend("hello-from-the-backend"), lab.node("laptop", version=parts.NEW)
    pod = lab.proxy(version=parts.NEW, cluster={"secret": STALE}, sysctler=False, TS_DEST_IP=backend.ipv4)

    heading(f"Starting a v{parts.NEW} proxy Pod with TS_DEST_IP={backend.ipv4}. Each version of its state Secret:")
    versions = [{}]

    def record(fields):
        show_change(versions[-1], fields)
        versions.append(fields)

    with pod.secret.watch(record):
        eventually(lambda: len(versions) > 1)
        container = pod.start()
        eventually(lambda: versions[-1].get("device_fqdn") == pod.device.fqdn)

    heading("Its log, without tailscaled's lines")
    print(*container.own_lines, sep="\n")
    heading("Its rules")
    print(*pod.rules(), sep="\n")
    heading(f"Fetching http://{pod.device.ipv4}:{PORT}/ from the second node")
    page = eventually(lambda: tcp_name(client, pod.device.ipv4))
    assert page == backend.name
    print(page)
    heading("containerbootctl status")
    print(container.exec(CONTROL, "status").stdout, end="")
    heading("Stopping the Pod")
    assert container.stop() == 0


def main():
    heading("Getting the lab's parts (the first run builds Tailscale, which takes minutes)")
    try:
        parts.prepare(everything=False)
    except parts.Missing as error:
        sys.exit(str(error))
    heading("Starting kube-apiserver and etcd, in namespaces of their own")
    with closing(World()) as world, closing(Cluster(world)) as cluster, closing(Lab(world, lambda: cluster)) as lab:
        demo(lab)
    print("Done. Nothing is left running.")


main()
