"""Where an operator Pod's restart goes: `python -m tests.bench.startup`. Times come from the log as it is written."""

import time
from collections import defaultdict
from contextlib import closing
from itertools import pairwise
from statistics import median

from tests.lab.cluster import Cluster
from tests.lab.container import OURS, STARTED
from tests.lab.lab import Lab
from tests.lab.world import World

RESTARTS = 9
# Each step, and the text that ends it.
STEPS = {
    "Python, settings": "containerboot 0.",
    "Config file, version, firewall probes": "Firewall backend",
    "Importing asyncio and the supervisor": "Supervisor loaded",
    "Importing kubernetes": "Kubernetes client loaded",
    "Permission checks and the reset": "Started tailscaled",
    "tailscaled, until Running": "Node state: Running",
    "device_id, rules, device_fqdn": STARTED,
}


def step_seconds(pod):
    container = pod.run(OURS, hold=True)
    with open(container.log_path) as log:
        text, times = "", [time.perf_counter()]
        container.release()
        for marker in STEPS.values():
            while marker not in (text := text + log.read()):
                assert container.is_running, text
                time.sleep(0.002)
            times.append(time.perf_counter())
    container.stop()
    return [end - start for start, end in pairwise(times)]


def main():
    samples = defaultdict(list)
    with closing(World()) as world, closing(Cluster(world)) as cluster, closing(Lab(world, lambda: cluster)) as lab:
        pod = lab.proxy(TS_DEST_IP="10.43.0.30", TS_DEBUG_FIREWALL_MODE="iptables", CONTAINERBOOT_LOG_LEVEL="debug")
        pod.start().stop()
        for _ in range(RESTARTS):
            for step, seconds in zip(STEPS, step_seconds(pod), strict=True):
                samples[step].append(seconds)
    print("| Step | Median |\n|---|---|")
    for step, values in samples.items():
        print(f"| {step} | {median(values) * 1000:.0f} ms |")


main()
