"""The image's `containerbootctl` and `containerboot-hold`. tests/run/test_signals.py has its PID 1."""

from tests.lab.container import AS_USER_1000, CONTROL, OURS
from tests.lab.internet import exit_node
from tests.support.native import build
from tests.support.waiting import eventually


def test_a_plain_health_answers_as_pythons_does_and_starts_no_python(lab):
    pod = lab.sidecar(TS_SOCKET="/run/a/ts.sock", TS_BOOT_TIMEOUT="10m")
    build(pod.programs, "control", '-DPYTHON_COMMANDS="/absent"')
    shell = pod.run("sh", "-c", "while true; do until [ -e /tmp/go ]; do sleep 0.1; done; . /tmp/go; done")

    def answers(code, text, *wrap):
        ours, pythons = (shell.exec(*wrap, program, "health") for program in ("control", CONTROL))
        assert (ours.returncode, ours.stdout, ours.stderr) == (pythons.returncode, pythons.stdout, "")
        return ours.returncode == code and text in ours.stdout

    def start(variables=""):
        shell.path("/tmp/next").write_text(f"rm /tmp/go; {variables} {OURS}")
        shell.path("/tmp/next").rename(shell.path("/tmp/go"))

    assert answers(1, "containerboot is not running here: nothing answers on /run/a/ts.sock.boot.")
    with lab.control.outage():
        start()
        eventually(lambda: answers(1, "cannot be reached: "))
    eventually(lambda: answers(0, "ok\n"), 60)
    assert answers(1, "belongs to another user", *AS_USER_1000)
    supervisor = shell.supervisor
    supervisor.suspend()
    assert answers(1, "did not answer in 5 s")
    supervisor.kill()
    eventually(lambda: "tailscaled" not in shell.exec("ps", "-eo", "comm").stdout)
    start("TS_DEST_IP=one TS_ROUTES=two")
    eventually(lambda: answers(1, ".\ncontainerboot has failed: TS_"))


def test_all_else_is_left_to_python(lab):
    pod = lab.sidecar()
    build(pod.programs, "control", f'-DPYTHON_COMMANDS="{CONTROL}"')
    container = pod.start(env={"TS_SOCKET": "/tmp/b.sock"})
    for env in (
        {"TS_SOCKET": ' "/tmp/b.sock"'},
        {"TS_SOCKET": "/a", "TS_TAILSCALED_EXTRA_ARGS": "-socket /tmp/b.sock"},
    ):
        assert container.exec("control", "health", env=env).stdout == "ok\n"
    assert '"ok": true' in container.exec("control", "health", "--json").stdout
    assert container.exec("control").returncode == 2


def test_the_hold_runs_its_command_only_while_the_kill_switch_and_its_exit_node_work(lab):
    gate = exit_node(lab)
    pod = lab.sidecar(extra_args="--exit-node=gate", TS_USERSPACE="false", CONTAINERBOOT_KILL_SWITCH="true")
    build(pod.programs, "hold")
    app = pod.run("hold", "sh", "-c", "iptables -t mangle -S CB-GUARD; exit 7").await_log("waiting for a healthy node")
    container = pod.start()
    assert (app.wait(), app.last_line) == (7, "-A CB-GUARD -j DROP")
    assert pod.run("hold", "absent").wait() == 127

    lab.control.approve_routes(gate.device, [])
    eventually(lambda: container.get("/healthz").status == 503)
    assert pod.run("hold", "true").await_log("waiting for a healthy node").stop() == 143
