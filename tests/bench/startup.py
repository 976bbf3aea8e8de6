"""Where an operator Pod's restart goes: `python -m tests.bench.startup`. Times come from the log as it is written."""

import time
from collections import defaultdict
from contextlib import closing
from statistics import median

from tests.lab import parts
from tests.lab.cluster import Cluster
from tests.lab.container import OURS, STARTED
from tests.lab.lab import Lab
from tests.lab.world import World

RESTARTS = 9
# Each moment, and the text that shows it. Some overlap, so each is timed from the start.
MOMENTS = {
    "Settings read": "containerboot 0.",
    "Config file, version and firewall checked": "Firewall backend",
    "tailscaled started": "Started tailscaled",
    "Supervisor loaded": "Supervisor loaded",
    "Running": "Node state: Running",
    "Rules in, and healthy": "Forwarding 100.",
    "Secret reset": "State Secret prepared",
    "Name and addresses claimed": STARTED,
}


def moments(pod):
    container, seen = pod.run(OURS, hold=True), {}
    with open(container.log_path) as log:
        text, started = "", time.perf_counter()
        container.release()
        while len(seen) < len(MOMENTS):
            assert container.is_running, text
            time.sleep(0.002)
            text += log.read()
            seen = {name: time.perf_counter() - started for name, marker in MOMENTS.items() if marker in text} | seen
    container.stop()
    return seen


def main():
    samples = defaultdict(list)
    with closing(World()) as world, closing(Cluster(world)) as cluster, closing(Lab(world, lambda: cluster)) as lab:
        pod = lab.proxy(
            version=parts.NEW,
            TS_DEST_IP="10.43.0.30",
            TS_DEBUG_FIREWALL_MODE="iptables",
            CONTAINERBOOT_LOG_LEVEL="debug",
        )
        pod.start().stop()
        pod.configure(AuthKey=None)
        for _ in range(RESTARTS):
            for step, seconds in moments(pod).items():
                samples[step].append(seconds)
    print("| Moment | Median |\n|---|---|")
    for step, values in sorted(samples.items(), key=lambda item: median(item[1])):
        print(f"| {step} | {median(values) * 1000:.0f} ms |")


main()
