"""What a client or a file can and cannot take from a running entrypoint."""

import json
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from containerboot.base import limits
from tests.lab import hardships
from tests.lab.traffic import raw_request
from tests.support.configs import ingress_entry, site
from tests.support.waiting import eventually

DEBUG = {"TS_ENABLE_METRICS": "true", "TS_DEBUG_ADDR_PORT": "127.0.0.1:9001"}


def peak_mib(process):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


def test_requests_past_the_limits_get_a_clear_refusal(lab):
    pod = lab.sidecar()
    container = pod.start()
    start = b"POST /healthz HTTP/1.1\r\nHost: x\r\n"
    chunks = b"Transfer-Encoding: chunked\r\n\r\n" + (b"10000\r\n" + b"x" * 0x10000 + b"\r\n") * 17
    for data, status in (
        (start + b"Big: " + b"x" * 20_000 + b"\r\n\r\n", 431),
        (start + b"Big: " + b"x" * 200_000, 431),
        (start + b"A: b\r\n" * 200 + b"\r\n", 431),
        (start + b"Content-Length: 2000000\r\n\r\n", 413),
        (start + chunks, 413),
        (b"\x16\x03\x01 not http\r\n\r\n", 400),
        (start, 408),
    ):
        assert raw_request(pod, data).startswith(b"HTTP/1.1 %d" % status)
    assert container.get("/healthz").status == 200
    assert "Traceback" not in container.log


def test_silent_clients_are_turned_out_and_never_keep_healthz_waiting(lab):
    pod = lab.sidecar()
    container = pod.start()
    with ExitStack() as stack:
        silent = [stack.enter_context(pod.connect("127.0.0.1", 9002)) for _ in range(600)]
        silent[-1].sendall(b"GET /hea")
        assert container.get("/healthz").status == 200
        assert b"more than 256 connections" in silent[0].recv(1000)
        eventually(lambda: container.supervisor.num_fds() < 300, 5)


@pytest.mark.parametrize("path", [b"/healthz", b"/debug/pprof/symbol"])
def test_unfinished_bodies_leave_memory_flat(lab, path):
    pod = lab.sidecar(**DEBUG)
    container = pod.start()
    before = peak_mib(container.supervisor)
    head = b"POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % (path, limits.REQUEST_BODY_BYTES)
    with ExitStack() as stack:
        for _ in range(250):
            with suppress(ConnectionError):  # One that was refused is closed on.
                client = stack.enter_context(pod.connect("127.0.0.1", 9002, timeout=20))
                client.sendall(head + b"x" * (limits.REQUEST_BODY_BYTES - 1))
        eventually(
            lambda: all(line.split()[0] == "0" for line in pod.sh("ss -Htn state established sport 9002").splitlines())
        )
        assert container.get("/healthz").status == 200
    assert peak_mib(container.supervisor) - before < 20
    whole = head.replace(b"/healthz", b"/debug/pprof/symbol") + b"0" * limits.REQUEST_BODY_BYTES
    eventually(lambda: raw_request(pod, whole).startswith(b"HTTP/1.1 200"))


def test_idle_clients_leave_enough_descriptors_to_start_the_daemon_again(lab):
    pod = lab.sidecar(TS_HEALTHCHECK_ADDR_PORT=":9003")
    container = pod.start(wrap=["prlimit", "--nofile=256:256"])
    supervisor, daemon = container.supervisor, container.daemon
    with ExitStack() as stack:
        supervisor.suspend()  # So that they all arrive at once.
        for port in (9002, 9003) * 300:
            stack.enter_context(pod.connect("127.0.0.1", port))
        supervisor.resume()
        eventually(lambda: container.get("/healthz").status == 200)
        assert 100 < supervisor.num_fds() < 180
        daemon.kill()
        eventually(lambda: container.daemon.pid != daemon.pid and container.get("/healthz").status == 200)
    assert "open files" not in container.log


def test_a_listener_that_finds_no_descriptor_says_so_and_recovers(lab):
    pod = lab.sidecar()
    container = pod.start()
    usual = container.supervisor.rlimit(psutil.RLIMIT_NOFILE)
    container.supervisor.rlimit(psutil.RLIMIT_NOFILE, (3, usual[1]))
    with pod.connect("127.0.0.1", 9002, timeout=20) as client:
        client.sendall(b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n")
        container.await_log("HTTP requests must wait: Too many open files")
        container.supervisor.rlimit(psutil.RLIMIT_NOFILE, usual)
        assert client.recv(100).startswith(b"HTTP/1.1 200")


def test_a_serve_file_of_escapes_takes_bounded_memory_and_probes_answer(lab):
    pod = lab.sidecar(TS_SERVE_CONFIG="/config/serve.json")
    volume = pod.volume("/config")
    container = pod.start()
    before = peak_mib(container.supervisor)
    config = site("10.0.0.1", port=443)
    config["Web"]["${TS_CERT_DOMAIN}:443"]["Handlers"]["/"] = {"Text": "\n" * (limits.FILE_BYTES // 2 - 200)}
    volume.put("serve.json", json.dumps(config)[:-1] + ",}")

    def is_served():
        if container.get("/healthz").status != 200:
            pytest.fail("/healthz failed meanwhile")
        return container.serve_config

    eventually(is_served)
    assert peak_mib(container.supervisor) - before < 100


def test_a_file_of_700_000_bad_entries_gets_one_line_and_the_last_good_one_stays(lab):
    pod = lab.ingress_replica()
    pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry(("100.100.9.9", "10.43.0.9"))})
    container = pod.start().await_ready()
    before = peak_mib(container.supervisor)
    pod.proxies.put("ingress-config.json", "{" + ",".join(f'"{number:x}":1' for number in range(700_000)) + "}")

    eventually(lambda: "more than the limit of 300,000 values" in container.get("/readyz").text)
    (line,) = eventually(lambda: [line for line in container.own_lines if "300,000" in line])
    assert "TS_INGRESS_PROXIES_CONFIG_PATH" in line
    assert "is skipped" not in container.log
    assert container.get("/healthz").status == 200
    assert pod.mentions("10.43.0.9")
    assert peak_mib(container.supervisor) - before < 100


def test_descriptors_that_run_out_as_the_daemon_crashes_are_named(lab):
    container = lab.sidecar().start()
    with hardships.without_descriptors(container):
        container.daemon.kill()
        container.await_log("no file descriptor is left. Raise the limit on open files")
    container.await_ready()
    assert "Traceback" not in container.log


def test_clients_of_a_slow_debug_route_that_hang_up_free_their_places(lab):
    pod = lab.sidecar(**DEBUG)
    container = pod.start()

    def relayed():
        return len(pod.sh("ss -Htn state established dport 9001").splitlines())

    with ExitStack() as stack:
        for _ in range(limits.SLOW_REQUESTS):
            client = stack.enter_context(pod.connect("127.0.0.1", 9002))
            client.sendall(b"GET /debug/pprof/heap?seconds=280 HTTP/1.1\r\nHost: x\r\n\r\n")
        eventually(lambda: relayed() == limits.SLOW_REQUESTS)
        assert container.get("/debug/pprof/heap").status == 503
    eventually(lambda: relayed() == 0)
    assert container.get("/debug/pprof/heap").status == 200
