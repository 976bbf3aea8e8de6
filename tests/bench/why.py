"""What it costs to say why a site is down: the commands in a large cluster, and the watch on visits under load."""

import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from statistics import median

from tests.bench.scenarios import image_files
from tests.bench.usage import cpu_seconds
from tests.lab.cgroup import Cgroup
from tests.lab.load import LOADS, LoadedProxy, Visitors
from tests.lab.operator import own_lab
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import Repeating
from tests.support.fleet import fleet, why
from tests.support.sites import Sites

PLAIN, GROUPS, SITES_A_GROUP = 490, 10, 151
LOAD_SECONDS = 40
WHY_SECONDS, SITES_SECONDS, MOST_PERCENT, MOST_MIB = 2, 5, 2, 2
_NO_WATCH = """
from containerboot.features import Feature

class Visits(Feature):
    def __init__(self, *given):
        pass
"""


def commands():
    with own_lab() as lab, ThreadPoolExecutor(4) as pool:
        sites = Sites(lab.namespace)
        for group in range(GROUPS):
            sites.group(f"group-{group}", [f"site-{group}-{number}" for number in range(SITES_A_GROUP)])
        list(pool.map(sites.plain, (f"plain-{number}" for number in range(PLAIN))))
        time.sleep(5)

        def timed(command, *argv, words):
            started = time.perf_counter()
            assert words in command(lab.namespace, *argv).stdout
            return time.perf_counter() - started

        return {
            "why": [timed(why, f"site-3-7.{DOMAIN}", words="No link is broken") for _ in range(5)],
            "sites": [timed(fleet, "--sites", words="0 of 2000 broken") for _ in range(5)],
        }


@cache
def _files_without_the_watch():
    files = image_files().with_name("image-files-without-visits")
    shutil.rmtree(files, ignore_errors=True)
    subprocess.run(["cp", "-al", image_files(), files], check=True)
    (folder,) = files.glob("opt/**/containerboot/features/visits")
    for path in folder.rglob("feature.*"):
        path.unlink()
    (folder / "feature.py").write_text(_NO_WATCH)
    return files


def _peak_mib(container):
    with open(f"/proc/{container.supervisor.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def under_load(lab, setup, *, kind, watches):
    """The entrypoint's share of the container's CPU, and its peak. One visit a second fails, so passes are counted."""
    proxy, cgroup = LoadedProxy(Visitors(lab), kind), lab.own(Cgroup(lab))
    container = setup.start(proxy.pod, *cgroup.enter, files=None if watches else _files_without_the_watch())
    container.await_started()
    proxy.await_traffic()
    time.sleep(3)
    ours, whole, deadline = cpu_seconds(container), cgroup.cpu_seconds(), time.monotonic() + LOAD_SECONDS
    with Repeating(proxy.fail_once, 1):
        while time.monotonic() < deadline:
            assert all(proxy.carries(load) for load in LOADS.values())
    assert "notice: Visits" not in container.log
    share = (cpu_seconds(container) - ours) / (cgroup.cpu_seconds() - whole)
    return {"percent": 100 * share, "mib": _peak_mib(container)}


def measure(run, setup):
    results = commands()
    for kind in ("replica", "forward"):
        results[kind] = {
            who: run(partial(under_load, kind=kind, watches=who == "with"), setup) for who in ("with", "without")
        }
    return results


def rows(results):
    for key, label, most in (("why", "`why`", WHY_SECONDS), ("sites", "`fleet --sites`", SITES_SECONDS)):
        seconds = results[key]
        cell = f"{median(seconds):.2g} s ({min(seconds):.2g} to {max(seconds):.2g})"
        yield f"{label} among 500 proxies and 2,000 sites", cell, "", f"Under {most} s", median(seconds) < most
    for kind, label in (("replica", "A replica that serves"), ("forward", "An L3 forward")):
        ours, without = results[kind]["with"], results[kind]["without"]
        for key, what, unit, most in (
            ("percent", "the entrypoint's share of the CPU under load", "%", MOST_PERCENT),
            ("mib", "the entrypoint's peak", "MiB", MOST_MIB),
        ):
            added = ours[key] - without[key]
            cell = f"{ours[key]:.3g} {unit}; {without[key]:.3g} if it did not watch visits"
            yield f"{label}: {what}", cell, "", f"{added:+.2f}; at most {most}", added <= most
