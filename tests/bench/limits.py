"""The scenarios for what counts against a container's limits: its peak memory, and what asking it costs."""

import os
import resource
import shutil
import time

from tests.bench.scenarios import SETTLE_SECONDS, InUse, image_files, with_failover
from tests.bench.usage import cpu_seconds, entrypoints_peak
from tests.lab import image
from tests.lab.cgroup import Cgroup
from tests.lab.group import Sources

PROBES = 100


def _health_check():
    kind, script = image.inspect(image.IMAGE)["Healthcheck"]["Test"]
    assert kind == "CMD-SHELL"
    return script


def _run(container, *argv):
    done = container.exec(*argv)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _again_and_again(script):
    return "sh", "-ec", f'for _ in $(seq {PROBES}); do sh -c "$0"; done', script


def _uncached_copy(lab):
    """Of the image's files. A cgroup is charged for the pages of a file only if it is the first to read them."""
    copy = shutil.copytree(image_files(), lab.directory / "files", symlinks=True)
    lab.cleanup.callback(shutil.rmtree, copy)
    os.sync()
    for path in copy.rglob("*"):
        if path.is_file() and not path.is_symlink():
            with open(path) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return copy


def pod_peak(lab, setup, *, is_cached=False, watches=True, fails_over=False):
    """Over a first start, changes that move a UDP flow, a scrape and a stop."""
    files = None if is_cached else _uncached_copy(lab)
    replica, cgroup = InUse(lab, setup), lab.own(Cgroup(lab))
    if fails_over:
        with_failover(lab, setup, replica.pod)
    if not watches:
        replica.pod.env["CONTAINERBOOT_WATCH"] = "false"
    sources = Sources(replica.pod, may_watch=fails_over)
    with entrypoints_peak(cgroup) as peak:
        container = setup.start(replica.pod, *cgroup.enter, files=files).await_started()
        replica.await_traffic()
        for _ in range(3):
            with replica.changing(setup) as changed:
                for place in (sources, replica.pod.proxies):
                    place.put("ingress-config.json", changed)
                time.sleep(SETTLE_SECONDS)
        assert container.get("/metrics").status == 200
        assert container.stop() == 0
    if not watches:
        return {"unwatched_pod_peak": peak}
    if fails_over:
        return {"both_pod_peak": peak, "both_cgroup_peak": [cgroup.peak_mib]}
    if is_cached:
        return {"pod_peak": peak, "cached_cgroup_peak": [cgroup.peak_mib]}
    return {"pod_peak": peak, "cgroup_peak": [cgroup.peak_mib]}


def sidecar_peak(lab, setup):
    """Over a first start, the image's HEALTHCHECK and a stop. Tailscale's image has no HEALTHCHECK."""
    pod, cgroup = lab.sidecar(version=setup.version), lab.own(Cgroup(lab))
    with entrypoints_peak(cgroup) as peak:
        container = setup.start(pod, *cgroup.enter).await_started()
        time.sleep(SETTLE_SECONDS)
        if setup.ours:
            assert _run(container, *cgroup.enter, *_again_and_again(_health_check())) == "ok\n" * PROBES
        assert container.stop() == 0
    return {"sidecar_peak": peak}


def asking(lab, setup):
    """What each command adds in an ingress replica: memory by a cgroup of its own, and CPU with the entrypoint's."""
    replica = InUse(lab, setup)
    container = setup.start(replica.pod).await_started().await_ready()
    results = {}
    for command in ("status", "doctor"):
        # A first run also brings its files into the page cache.
        assert "no counter" not in _run(container, "containerbootctl", command)
        cgroup = lab.own(Cgroup(lab))
        _run(container, *cgroup.enter, "containerbootctl", command)
        results[command] = cgroup.peak_mib

    def cpu_so_far():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) + cpu_seconds(container)

    for name, script in (("healthcheck", _health_check()), ("health", "exec containerbootctl health")):
        before = cpu_so_far()
        assert _run(container, *_again_and_again(script)) == "ok\n" * PROBES
        results[name] = (cpu_so_far() - before) * 1000 / PROBES
    return results
