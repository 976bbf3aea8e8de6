"""A container: new mount and PID namespaces in a Pod's network, with its own /tmp, /run, /dev and /etc."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.lab import parts, traffic
from tests.lab.world import end
from tests.support.logged import Logged
from tests.support.waiting import eventually

OURS = str(Path(sys.executable).parent / "containerboot")
CONTROL = f"{OURS}ctl"
STARTED = "Startup complete, waiting for shutdown signal"
AS_USER_1000 = ["setpriv", "--reuid=1000", "--regid=1000", "--clear-groups", "--inh-caps=-all"]
_NEEDED = (parts.CHECKOUT, parts.CACHE, Path(sys.prefix), Path(sys.base_prefix))


def _cover(directory, mode):
    """Lay an empty directory over one of the machine's, keeping what the entrypoint runs from."""
    if not (kept := sorted(path for path in _NEEDED if path.is_relative_to(directory))):
        return [f"mount -t tmpfs -o mode={mode} none {directory}"]
    lines = [f"mount -t tmpfs -o mode={mode},X-mount.mkdir none /run/cover"]
    for path in (path for path in kept if not any(other in path.parents for other in kept)):
        place = shlex.quote(f"/run/cover/{path.relative_to(directory)}")
        lines.append(f"mount --rbind -o X-mount.mkdir {shlex.quote(str(path))} {place}")
    return [*lines, f"mount --move /run/cover {directory}"]


def _set_up(pod, mounts, termination_log):
    """Return lines of shell. They start few programs, since each test runs them several times."""
    mounts = {"/etc/hosts": pod.hosts, "/dev/termination-log": termination_log, **mounts}
    lines = [
        "set -e; umask 022",
        "mount -t tmpfs -o mode=755 none /run; mount -t tmpfs -o mode=755 none /var/lib",
        *_cover("/tmp", 1777),
        *_cover("/root", 755),
        "mount -t tmpfs -o mode=755 none /dev",
        f"cp -a {pod.world.skeleton}/dev/. /dev; cp -a {pod.world.skeleton}/etc /run",
        "mount -t overlay -o lowerdir=/etc,upperdir=/run/etc/upper,workdir=/run/etc/work none /etc",
        f"echo {pod.name} >/proc/sys/kernel/hostname",
    ]
    for target, source in mounts.items():
        if Path(source).is_dir():
            lines.append(f"mount --bind -o X-mount.mkdir {source} {target}")
        else:
            parent = Path(target).parent
            lines.append(f"[ -d {parent} ] || mkdir -p {parent}; : >>{target}; mount --bind {source} {target}")
    return lines


class Container(Logged):
    def __init__(self, pod, command, env, *, mounts=None, prepare="", wrap=(), hold=False):
        """`prepare` is shell to run first, and `wrap` a command such as setpriv. `hold` waits for `release`."""
        self.pod, self.env, self._wrap = pod, env, list(wrap)
        number = pod.world.number()
        self.log_path = pod.directory / f"container-{number}.log"
        self.termination_log = pod.directory / f"termination-{number}"
        self.termination_log.touch()
        script = "\n".join(
            [
                *_set_up(pod, mounts or {}, self.termination_log),
                prepare,
                'cd /; echo ready; read -r _; exec "$@" >&2 </dev/null',
            ]
        )
        namespaces = ["unshare", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        with open(self.log_path, "wb") as log:
            self.process = subprocess.Popen(
                [*pod.enter(), *namespaces, "sh", "-c", script, "sh", *map(str, [*self._wrap, *command])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=env,
            )
        with self.process.stdout as output:
            assert output.readline() == b"ready\n", self.log
        self.init = psutil.Process(self.process.pid).children()[0].children()[0]
        if not hold:
            self.release()

    def release(self):
        with self.process.stdin as gate:
            gate.write(b"\n")

    @property
    def own_lines(self):
        return [line for line in self.log.splitlines() if line.startswith("boot: ")]

    def await_log(self, text, timeout=45, *, times=1):
        eventually(lambda: self.has_logged(text, times), timeout)
        return self

    def await_started(self, timeout=45):
        return self.await_log(STARTED, timeout)

    def wait(self, timeout=45):
        return self.process.wait(timeout)

    def signal(self, number=signal.SIGTERM):
        with suppress(psutil.NoSuchProcess):
            self.init.send_signal(number)

    def stop(self):
        self.signal()
        return self.wait()

    def kill(self):
        self.signal(signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        end(self.process)

    def processes(self):
        return [self.init, *self.init.children(recursive=True)]

    @property
    def daemon(self):
        def find():
            with suppress(psutil.NoSuchProcess):
                return next((each for each in self.processes() if each.name() == "tailscaled"), None)

        return eventually(find)

    @property
    def supervisor(self):
        return self.daemon.parent()

    def path(self, inside):
        return Path(f"/proc/{self.init.pid}/root{inside}")

    def exec(self, *argv, env=None):
        enter = ["nsenter", f"--target={self.init.pid}", "--mount", "--net", "--pid", "--uts"]
        command = [*enter, *self._wrap, *map(str, argv)]
        return subprocess.run(command, env=self.env | (env or {}), capture_output=True, text=True, timeout=60)

    def tailscale(self, *argv):
        done = self.exec("tailscale", f"--socket={self.env.get('TS_SOCKET', '/tmp/tailscaled.sock')}", *argv)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def status(self):
        return json.loads(self.exec(CONTROL, "status", "--json").stdout)

    def report(self):
        """What `status` is told. A test that asks again and again saves a start of Python each time."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(10)
            connection.connect(f"{self.path(self.env.get('TS_SOCKET', '/tmp/tailscaled.sock'))}.boot")
            connection.sendall(b"all")
            with connection.makefile("rb") as stream:
                answer = stream.readline()
        assert answer
        return json.loads(answer)

    def localapi(self, path, method="GET", body=None):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(40)
            connection.connect(os.fspath(self.path(self.env.get("TS_SOCKET", "/tmp/tailscaled.sock"))))
            sent = None if body is None else json.dumps(body)
            reply = traffic.exchange(
                connection, method, f"/localapi/v0/{path}", sent, {"Host": "local-tailscaled.sock"}
            )
        assert reply.status == 200, reply.text
        return json.loads(reply.body or "null")

    @property
    def prefs(self):
        return self.localapi("prefs")

    @property
    def advertised(self):
        return sorted(self.prefs["AdvertiseServices"] or [])

    @property
    def serve_config(self):
        return self.localapi("serve-config") or {}

    def get(self, path, port=9002, timeout=5):
        """From inside the Pod, since an egress proxy forwards all that comes from outside."""
        return traffic.request(self.pod, "127.0.0.1", port, path, timeout=timeout)

    def metrics(self):
        """Our samples, by name and labels, without our prefix."""
        lines = (
            line for line in self.get("/metrics", timeout=10).text.splitlines() if line.startswith("containerboot_")
        )
        return {name: float(value) for name, value in (line[len("containerboot_") :].rsplit(" ", 1) for line in lines)}

    def await_ready(self, timeout=45):
        def is_ready():
            reply = self.get("/readyz")
            assert reply.status == 200, reply.text
            return True

        eventually(is_ready, timeout)
        return self
