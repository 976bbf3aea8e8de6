"""The real entrypoint as a process among the stand-ins. It reads like the lab's Container."""

import json
import signal
import socket
import subprocess

from tests.lab import traffic
from tests.lab.container import CONTROL, OURS, STARTED
from tests.support.logged import Logged
from tests.support.waiting import eventually

PATIENCE_SECONDS = 30


def soon(condition):
    return eventually(condition, PATIENCE_SECONDS, 0.02)


class Entrypoint(Logged):
    def __init__(self, env, log_path):
        self.env, self.log_path = env, log_path
        with open(log_path, "wb") as log:
            self.process = subprocess.Popen(
                [OURS], env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=log_path.parent
            )

    def await_log(self, text, *, times=1):
        soon(lambda: self.has_logged(text, times))
        return self

    def await_started(self):
        return self.await_log(STARTED)

    def wait(self):
        return self.process.wait(PATIENCE_SECONDS)

    def signal(self, number=signal.SIGTERM):
        self.process.send_signal(number)

    def stop(self):
        self.signal()
        return self.wait()

    def close(self):
        """Gently at first, so that it ends its own children."""
        try:
            self.stop()
        finally:
            self.process.kill()
            self.process.wait()

    def connect(self):
        host, _, port = self.env["TS_LOCAL_ADDR_PORT"].partition(":")
        return socket.create_connection((host, int(port)), PATIENCE_SECONDS)

    def get(self, path, method="GET"):
        return traffic.exchange(self.connect(), method, path)

    def await_answer(self, path, status, text=""):
        def answers():
            reply = self.get(path)
            assert reply.status == status and text in reply.text, f"{path} answers {reply.status}: {reply.text}"
            return reply

        return soon(answers)

    def await_ready(self):
        self.await_answer("/readyz", 200)
        return self

    def await_trouble(self, text):
        """Until /readyz gives this as a reason."""
        return self.await_answer("/readyz", 503, text).text

    def metric(self, name):
        """`name` has its labels, but not our prefix."""
        samples = dict(line.rsplit(" ", 1) for line in self.get("/metrics").text.splitlines() if line[:1] != "#")
        return float(samples[f"containerboot_{name}"])

    def command(self, *argv):
        return run_command(self.env, *argv)

    def status(self):
        return json.loads(self.command("status", "--json").stdout)


def run_command(env, *argv):
    return subprocess.run([CONTROL, *argv], env=env, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
