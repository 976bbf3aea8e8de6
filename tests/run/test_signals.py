"""PID 1's duties, signals and exit codes, with real processes."""

import json
import re
import signal
import subprocess

import psutil
import pytest

from containerboot import __version__
from containerboot.init import STOP_SIGNALS
from tests.lab import parts
from tests.lab.container import OURS
from tests.lab.traffic import assert_reaches
from tests.support.native import build
from tests.support.waiting import eventually

NOT_PID_1 = ["sh", "-c", f"{OURS}; exit $?"]


@pytest.fixture(params=["the image's", "pip's"])
def launcher(request, lab):
    """Each does the duties of PID 1."""
    return OURS if request.param == "pip's" else build(lab.directory, "launch", f'-DPYTHON_ENTRYPOINT="{OURS}"')


def test_help_and_version_work_and_a_bad_option_exits_2():
    def run(*argv):
        return subprocess.run([OURS, *argv], capture_output=True, text=True)

    assert run("--version").stdout == f"containerboot {__version__}\n"
    assert all(command in run("--help").stdout for command in ("check", "doctor", "health", "status"))
    assert run("--no-such").returncode == 2


def test_any_other_command_replaces_us_with_clean_signals():
    done = subprocess.run(
        [OURS, "sh", "-c", "grep -E 'SigBlk|SigIgn' /proc/self/status; exit 7"], capture_output=True, text=True
    )
    blocked, ignored = (int(mask, 16) for mask in re.findall(r"\t(\w+)", done.stdout))
    assert (done.returncode, blocked, ignored >> (signal.SIGPIPE - 1) & 1) == (7, 0, 0)
    assert subprocess.run([OURS, "no-such-command"], capture_output=True).returncode == 127


def test_run_sh_becomes_the_entrypoint(lab):
    container = lab.sidecar().start(parts.CHECKOUT / "run.sh")
    assert container.stop() == 0


def test_pid_1_reaps_orphans(lab, launcher):
    container = lab.sidecar().start(launcher)
    container.exec("sh", "-c", "for i in $(seq 20); do (sleep 1 >/dev/null 2>&1 &); done")
    assert len(container.init.children()) > 1
    eventually(lambda: len(container.init.children()) == 1)
    assert container.is_running


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize(
    "moment", ["", "containerboot ", "Firewall backend", "Program starting", "Node state", "Startup complete"]
)
def test_a_stop_signal_exits_0_at_any_moment_of_start_up(lab, number, moment):
    container = lab.proxy(TS_DEST_IP="10.43.0.30").run()
    eventually(lambda: container.init.children() and moment in container.log, interval=0.001)
    container.signal(number)
    assert container.wait(15) == 0
    assert "Traceback" not in container.log


@pytest.mark.parametrize("number", STOP_SIGNALS)
def test_each_stop_signal_is_passed_on_from_the_first_moment(lab, launcher, number):
    container = lab.sidecar().run(launcher)
    eventually(container.init.children, interval=0.001)
    container.signal(number)
    assert container.wait(15) == 0


def test_a_failure_and_another_command_keep_their_exit_codes(lab, launcher):
    pod = lab.sidecar()
    assert pod.run(launcher, env={"TS_DEST_IP": "nonsense"}).wait() == 1
    other = pod.run(launcher, "sh", "-c", "echo $$; grep SigBlk /proc/self/status; exit 7")
    assert (other.wait(), other.log.split()) == (7, ["1", "SigBlk:", "0" * 16])


def test_a_signal_that_came_before_python_was_ready_is_not_lost(lab):
    """The image's launcher blocks signals in this way."""
    pod = lab.sidecar()
    container = pod.run("env", "--block-signal=TERM", "perl", "-e", f'kill "TERM", $$; exec "{OURS}"')
    assert container.wait(15) == 0


@pytest.mark.parametrize("waiting_for", ["a person", "the API server"])
def test_a_stop_signal_ends_a_wait(lab, waiting_for):
    lab.control.policy(Interactive=True)
    pod = lab.sidecar(TS_AUTHKEY=None) if waiting_for == "a person" else lab.proxy()
    with pod.api_outage(verdict="drop"):
        container = pod.run().await_log("/auth/" if waiting_for == "a person" else "cannot be reached")
        assert container.stop() == 0


def test_it_works_as_well_when_it_is_not_pid_1(lab):
    container = lab.sidecar().start(*NOT_PID_1)
    assert container.supervisor.parent() == container.init
    container.supervisor.terminate()
    assert container.wait() == 0


def test_tailscaled_does_not_outlive_a_killed_supervisor(lab):
    container = lab.sidecar().start("sh", "-c", f"{OURS}; sleep 60")
    daemon = container.daemon
    container.supervisor.kill()
    eventually(lambda: not daemon.is_running() or daemon.status() == psutil.STATUS_ZOMBIE, 10)


def test_a_killed_supervisor_gives_128_plus_the_signal(lab, launcher):
    container = lab.sidecar().start(launcher)
    container.supervisor.kill()
    assert container.wait() == 137


def test_a_killed_daemon_is_back_in_service_as_the_same_node(lab, stack):
    backend, client = lab.backend(), lab.node()
    pod = lab.sidecar(version=stack[0], TS_USERSPACE="false", TS_DEST_IP=backend.ipv4, TS_DEBUG_FIREWALL_MODE=stack[1])
    container = pod.start()
    device = pod.device
    container.daemon.kill()
    container.await_log("killed by signal 9").await_log("Startup complete", times=2)
    assert container.status()["node"]["id"] == device.id
    assert_reaches(client, device.ipv4, backend)


def test_the_fifth_crash_in_five_minutes_is_fatal(lab):
    container = lab.sidecar().run()
    for life in range(1, 6):
        container.await_log("Startup complete", times=life).daemon.kill()
    assert container.wait() == 1
    assert "5th failure in 5 minutes" in container.last_line


def test_a_daemon_that_exits_0_ends_the_container_with_0(lab):
    container = lab.sidecar().start()
    container.daemon.terminate()
    assert container.wait() == 0


def test_a_daemon_that_exits_before_its_socket_is_fatal_at_once(lab, version):
    container = lab.sidecar(version=version, TS_TAILSCALED_EXTRA_ARGS="--no-such-flag").run()
    assert container.wait(15) == 1
    assert "exited with status 2 before it was ready" in container.last_line


def test_a_daemon_that_hangs_is_killed_at_shutdown(lab):
    container = lab.sidecar().start()
    container.daemon.suspend()
    assert container.stop() == 0
    assert "did not stop in time" in container.last_line


def test_a_change_made_while_the_daemon_pauses_is_applied_after(lab):
    pod = lab.sidecar(TS_SERVE_CONFIG="/config/serve.json")
    files = pod.volume("/config")
    container = pod.start()
    container.daemon.suspend()
    files.put("serve.json", {"TCP": {"80": {"TCPForward": "127.0.0.1:1"}}})
    container.await_log("tailscaled does not answer")
    assert container.get("/healthz").status == 200
    container.daemon.resume()
    eventually(lambda: "80" in container.serve_config["TCP"])
    assert container.await_ready().status()["daemon_restarts"] == 0


def test_a_watch_that_overflowed_misses_no_change(lab, version):
    """With its reader stopped, v1.102 closes the watch and v1.94 drops messages without a word."""
    container = lab.sidecar(version=version, CONTAINERBOOT_LOG_LEVEL="debug").start()
    container.supervisor.suspend()
    for number in range(600):
        container.localapi("prefs", "PATCH", {"AdvertiseServices": [f"svc:s{number}"], "AdvertiseServicesSet": True})
    container.supervisor.resume()
    container.await_log("Watching tailscaled's events again").await_log("Now advertising svc:s599")


def test_a_bus_that_refuses_for_a_minute_is_fatal(lab):
    container = lab.sidecar().start()
    container.supervisor.suspend()
    for number in range(110):
        container.localapi("prefs", "PATCH", {"Hostname": f"name-{number}", "HostnameSet": True})
    container.path("/tmp/tailscaled.sock").unlink()
    container.supervisor.resume()
    assert container.wait(90) == 1
    assert "after 60 s: tailscaled's events cannot be followed" in container.last_line


def test_a_bug_is_fatal_with_a_traceback_and_stops_the_daemon(lab):
    broken = "import containerboot.tailscale.argv as a, containerboot.__main__ as m; a.plan_prefs = None; m.main()"
    container = lab.sidecar().run("python", "-c", broken)
    assert container.wait() == 1
    assert "Traceback" in container.log
    assert "has a bug: TypeError" in container.last_line


def test_logs_can_be_json_and_quieter(lab):
    pod = lab.sidecar(CONTAINERBOOT_LOG_FORMAT="json", CONTAINERBOOT_LOG_LEVEL="warning", TS_HOSTNME="x")
    container = pod.run().await_ready()
    (entry,) = (json.loads(line) for line in container.log.splitlines() if line.startswith("{"))
    assert (entry["level"], entry.keys()) == ("warning", {"time", "level", "msg"})
    assert container.own_lines == []


def test_a_sidecar_loads_nothing_that_its_mode_does_not_need(lab):
    container = lab.sidecar(PYTHONPROFILEIMPORTTIME="1").start()
    imported = set(re.findall(r"^import time:.*\| +(\S+)$", container.log, re.MULTILINE))
    assert "asyncio" in imported
    assert not imported & {"kubernetes", "click", "psutil", "pyroute2", "prometheus_client", "asyncinotify", "_ssl"}
