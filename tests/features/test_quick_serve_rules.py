"""CONTAINERBOOT_SERVE and CONTAINERBOOT_CERT_DIR among the stand-ins."""

import json
import os
import socket

import pytest

from tests.fakes.entrypoint import soon
from tests.support.waiting import throughout


def test_what_it_sets_is_recorded_in_format_1_and_goes_with_the_variable(sandbox):
    entrypoint = sandbox.sidecar().start(CONTAINERBOOT_SERVE="funnel=1").await_ready()
    host, record = "sidecar.lab.ts.net:443", sandbox.state / "containerboot-serve.json"
    assert json.loads(record.read_text()) == [
        [["TCP", "443"], {"HTTPS": True}],
        [["Web", host, "Handlers", "/"], {"Proxy": "http://127.0.0.1:1"}],
        [["AllowFunnel", host], True],
    ]
    assert sandbox.tailnet.certificate_orders[0] == "sidecar.lab.ts.net"
    entrypoint.stop()
    sandbox.start().await_log("Turning Funnel off")
    soon(lambda: sandbox.tailscaled.daemon.serve_config == {} and not record.exists())


def test_funnel_goes_even_if_the_file_that_takes_its_place_is_broken(sandbox):
    sandbox.sidecar().start(CONTAINERBOOT_SERVE="funnel=1").await_ready().stop()
    sandbox.start(TS_SERVE_CONFIG=sandbox.directory).await_trouble("it is a directory")
    soon(lambda: sandbox.tailscaled.daemon.serve_config == {})


def test_in_a_secret_that_takes_no_record_the_settings_are_the_whole_truth(sandbox):
    sandbox.sidecar().join_cluster().api.allowed["secrets"] = {"get", "update"}
    entrypoint = sandbox.start(CONTAINERBOOT_SERVE="funnel=1").await_ready()
    assert sandbox.tailscaled.daemon.serve_config["AllowFunnel"]
    entrypoint.stop()
    sandbox.start().await_ready()
    assert sandbox.tailscaled.daemon.serve_config == {}


def test_a_udp_word_forwards_only_its_port(sandbox):
    sandbox.sidecar(TS_USERSPACE="false", CONTAINERBOOT_SERVE="udp:53=10.43.0.30:5353").start().await_ready()
    own = sandbox.tailnet.device.ipv4
    assert [sandbox.firewall.backends(own, 53, protocol) for protocol in ("udp", "tcp")] == [["10.43.0.30:5353"], []]


def test_plain_files_that_were_there_are_replaced(sandbox):
    directory = sandbox.directory / "certs"
    directory.mkdir()
    (directory / "tls.crt").write_text("old")
    owner = f"{os.geteuid()}:{os.getegid()}"
    sandbox.sidecar().start(CONTAINERBOOT_CERT_DIR=directory, CONTAINERBOOT_CERT_OWNER=owner).await_answer(
        "/healthz", 200
    )
    assert (directory / "tls.crt").read_text().startswith("-----BEGIN CERTIFICATE")
    assert "PRIVATE KEY" in (directory / "tls.key").read_text()


def test_check_prints_the_config_and_the_kill_switchs_rules(sandbox):
    env = {"CONTAINERBOOT_KILL_SWITCH": "true", "TS_USERSPACE": "false", "TS_EXTRA_ARGS": "--exit-node=gate"}
    done = sandbox.sidecar(CONTAINERBOOT_SERVE="app:3000 udp:1=game:2", **env).command("check")
    assert done.returncode == 0
    for expected in (
        '"Proxy": "http://app:3000"',
        "--dport 1 -j DNAT --to-destination 192.0.2.2:2",
        "CB-GUARD -j DROP",
    ):
        assert expected in done.stdout


def test_with_nobody_asking_a_dead_web_server_is_logged_and_a_database_sees_no_connection(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as web, socket.create_server(("127.0.0.1", 0)) as database:
        web_port, database_port = web.getsockname()[1], database.getsockname()[1]
        words = f"http:80={web_port} tcp:3306={database_port}"
        entrypoint = sandbox.sidecar(CONTAINERBOOT_SERVE=words).shorten("probes").start().await_ready()
        throughout(lambda: "takes no connection" not in entrypoint.log, 1)
        web.close()
        entrypoint.await_log(f":{web_port}', takes no connection").await_log("left it in a dead network")
        database.setblocking(False)
        with pytest.raises(BlockingIOError):
            database.accept()
