"""What a client can and cannot take from a running entrypoint."""

from contextlib import ExitStack

from tests.lab.traffic import raw_request
from tests.support.waiting import eventually


def test_requests_past_the_limits_get_a_clear_refusal(lab):
    pod = lab.sidecar()
    container = pod.start()
    start = b"POST /healthz HTTP/1.1\r\nHost: x\r\n"
    chunks = b"Transfer-Encoding: chunked\r\n\r\n" + (b"10000\r\n" + b"x" * 0x10000 + b"\r\n") * 17
    for data, status in (
        (start + b"Big: " + b"x" * 20_000 + b"\r\n\r\n", 431),
        (start + b"Big: " + b"x" * 200_000, 431),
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
