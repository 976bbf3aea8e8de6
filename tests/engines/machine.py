"""A lab host on which an engine may run: namespaces and cgroups of its own, behind the guards of guard.sh."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import psutil

from tests.engines import tools
from tests.lab.parts import SYSTEM_PATH
from tests.lab.world import BRIDGE4, Host
from tests.support.waiting import eventually

KUBELET_SYSCTLS = {
    "vm.overcommit_memory": 1,
    "vm.panic_on_oom": 0,
    "kernel.panic": 10,
    "kernel.panic_on_oops": 1,
    "kernel.keys.root_maxkeys": 1_000_000,
    "kernel.keys.root_maxbytes": 25_000_000,
}
CGROUP_PREFIX = "containerboot-engine-"
_JOIN_CGROUPS = (
    'for each in "$@"; do [ "$each" = -- ] && break; echo 0 >"$each/cgroup.procs"; shift; done; shift; exec "$@"'
)


def machine_state():
    """What no engine may change: the sysctls that one would set, and every cgroup but those of engines."""
    names = (*KUBELET_SYSCTLS, "net.netfilter.nf_conntrack_max")
    cgroups = set()
    for parent in _own_cgroups():
        root = Path(*parent.parts[:5])
        cgroups |= {each for each in (*root.iterdir(), *parent.iterdir()) if each.is_dir()}
    return (
        {name: Path("/proc/sys", *name.split(".")).read_text() for name in names},
        {each for each in cgroups if not each.name.startswith(CGROUP_PREFIX)},
    )


def _own_cgroups():
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        directory = Path("/sys/fs/cgroup", controller.removeprefix("name=") or "unified", path.lstrip("/"))
        assert (directory / "cgroup.procs").exists(), f"The engines need cgroup v1, and {directory} is not there."
        yield directory


class Machine(Host):
    """Its network is the host's, with the bridge as its way out. `run` and `daemon` also enter the rest."""

    def __init__(self, lab, ca=None):
        super().__init__(lab.world, "node")
        self._before, self._cgroups, self._holder, self._daemons = machine_state(), [], None, []
        self.directory = lab.directory / f"machine-{lab.world.number()}"
        self.directory.mkdir()
        self.env = {"PATH": f"/run/bin:{tools.path()}:{SYSTEM_PATH}", "HOME": str(self.directory)}
        lab.own(self)
        lab.sources_of_logs.append(self)
        self._make_cgroups()
        self._guard()
        self._amend_containers(ca)

    def _make_cgroups(self):
        """Below our own, so that the limits on the tests still hold."""
        for parent in _own_cgroups():
            cgroup = parent / f"{CGROUP_PREFIX}{os.getpid()}-{self.link}"
            cgroup.mkdir()
            self._cgroups.append(cgroup)
            for name in ("cpuset.cpus", "cpuset.mems") if parent.parts[4] == "cpuset" else ():
                (cgroup / name).write_text((parent / name).read_text())

    def _guard(self):
        namespaces = ["--mount", "--pid", "--uts", "--ipc", "--cgroup", "--fork", "--mount-proc", "--kill-child"]
        guard = ["bash", Path(__file__).with_name("guard.sh"), self.directory, *self._cgroups]
        answers = " ".join(f"{name}={value}" for name, value in KUBELET_SYSCTLS.items())
        self._holder = subprocess.Popen(
            self._in_cgroups(*self.enter(), "unshare", *namespaces, *guard),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self.env | {"KUBELET_SYSCTLS": answers, "NAME_SERVER": BRIDGE4},
        )
        assert self._holder.stdout.readline() == b"ready\n", "a guard cannot be set, so no engine is started"
        self._pid = psutil.Process(self._holder.pid).children()[0].children()[0].pid

    def _amend_containers(self, ca):
        """What the script `runc` adds to every container."""
        self.path("/run/bin/real-runc").symlink_to(shutil.which("runc", path=tools.path()))
        not_the_network = [f"/proc/sys/{name}" for name in os.listdir("/proc/sys") if name != "net"]
        env, mounts = {"TS_NO_LOGS_NO_SUPPORT": "true"}, []
        if ca:
            env |= ca.env | {"SSL_CERT_FILE": "/dev/lab-ca.crt"}  # /dev is writable even where the root is not.
            mounts = [{"source": ca.env["SSL_CERT_FILE"], "destination": "/dev/lab-ca.crt", "options": ["bind", "ro"]}]
        amendments = {"readonlyPaths": [*not_the_network, "/proc/sysrq-trigger", "/sys"], "mounts": mounts}
        self.path("/run/lab.json").write_text(json.dumps(amendments | {"env": [f"{k}={v}" for k, v in env.items()]}))

    def _in_cgroups(self, *argv):
        return [*map(str, ("sh", "-ec", _JOIN_CGROUPS, "sh", *self._cgroups, "--", *argv))]

    def _inside(self, argv):
        return self._in_cgroups("nsenter", f"--target={self._pid}", "--all", "--", *argv)

    def path(self, inside):
        return Path(f"/proc/{self._pid}/root{inside}")

    def write(self, inside, content):
        """Anything but text is written as JSON, which is also YAML. Returns the path."""
        self.path(inside).parent.mkdir(parents=True, exist_ok=True)
        self.path(inside).write_text(content if isinstance(content, str) else json.dumps(content))
        return inside

    def run(self, *argv, env=None, stdin=None, check=True, timeout=120):
        done = subprocess.run(
            self._inside(argv),
            env=self.env | (env or {}),
            input=stdin or "",
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert not (check and done.returncode), f"{argv}: {done.stdout[-3000:]}{done.stderr[-3000:]}"
        return done

    def daemon(self, *argv):
        with open(self.directory / f"{argv[0]}.log", "ab") as log:
            process = subprocess.Popen(
                self._inside(argv), env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._daemons.append(process)
        return process

    def logs(self):
        paths = [*self.directory.glob("*.log"), *self.directory.glob("var/log/pods/*/*/*.log")]
        for path in [*paths, *self.directory.glob("var/lib/docker/containers/*/*-json.log")]:
            lines = path.read_text(errors="replace").splitlines()
            ours = [line for line in lines[:-10] if "boot: " in line][-30:]
            yield str(path.relative_to(self.directory)), "\n".join(line[:400] for line in (*ours, *lines[-10:]))

    def close(self):
        for cgroup in self._cgroups:  # A paused container cannot die, and would hold the PID namespace open.
            for state in cgroup.rglob("freezer.state"):
                state.write_text("THAWED")
        if self._holder:
            self._holder.communicate(timeout=60)
        for process in self._daemons:
            process.wait(60)
        for cgroup in self._cgroups:
            eventually(lambda cgroup=cgroup: _remove(cgroup), 30)
        super().close()
        assert machine_state() == self._before, "THE MACHINE'S SYSCTLS OR CGROUPS HAVE CHANGED"


def _remove(cgroup):
    for directory, _, _ in os.walk(cgroup, topdown=False):
        os.rmdir(directory)
    return True
