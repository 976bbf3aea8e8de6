"""One loop writes the advertised Services. None of its jobs may hold up or undo another."""

from hypothesis import given
from hypothesis import strategies as st

from containerboot.features.advertising.plan import plan_services, wish_for
from containerboot.serve.model import ServeConfig
from containerboot.serve.plan import Served
from tests.fakes.entrypoint import soon
from tests.support.configs import site
from tests.support.waiting import throughout

SERVICES = st.frozensets(st.sampled_from([f"svc:{name}" for name in "abcde"]))


def serving(*services):
    return {"Services": {name: site("10.43.0.30", f"{name.removeprefix('svc:')}.lab.ts.net") for name in services}}


def with_serve_file(sandbox, *services):
    files = sandbox.volume("serve")
    files.put("serve.json", serving(*services))
    sandbox.env["TS_SERVE_CONFIG"] = files.path / "serve.json"
    return files


@given(advertised=SERVICES, served=SERVICES, dropped=SERVICES, left_to_siblings=SERVICES)
def test_what_is_served_is_advertised_and_what_has_ended_is_not(advertised, served, dropped, left_to_siblings):
    wish = wish_for(Served(ServeConfig(serving(*served)), dropped=dropped - served), left_to_siblings)
    planned = plan_services(advertised, wish)
    assert served - left_to_siblings <= planned <= served | advertised
    assert planned.isdisjoint((dropped - served) | left_to_siblings)
    assert plan_services(planned, wish) == planned


def test_a_config_that_tailscaled_refuses_holds_up_no_withdrawal(sandbox):
    files = with_serve_file(sandbox, "svc:db", "svc:wiki")
    entrypoint = sandbox.use_config_file().start().await_ready()
    sandbox.configure(PostureChecking=True)  # We know that field, and the stand-in does not.
    entrypoint.await_trouble("tailscaled refused")
    files.put("serve.json", serving("svc:wiki"))
    soon(lambda: sandbox.tailscaled.advertised == ["svc:wiki"])
    entrypoint.await_trouble("tailscaled refused")


def test_a_reload_of_the_config_file_keeps_the_served_services(sandbox):
    with_serve_file(sandbox, "svc:db")
    entrypoint = sandbox.use_config_file().start().await_ready()
    sandbox.configure(Hostname="renamed")
    entrypoint.await_log("Config file reloaded").await_ready()
    soon(lambda: sandbox.tailscaled.advertised == ["svc:db"])


def test_our_login_keeps_a_persons_drain(sandbox):
    with_serve_file(sandbox, "svc:db", "svc:wiki")
    entrypoint = sandbox.sidecar().start().await_log("Now advertising")
    daemon = sandbox.tailscaled.daemon
    with daemon.lock:
        daemon.edit_prefs({"AdvertiseServices": ["svc:wiki"]})
    sandbox.tailnet.device.expired = True
    entrypoint.await_log("Now advertising svc:wiki").await_ready()
    throughout(lambda: sandbox.tailscaled.advertised == ["svc:wiki"], 0.5)


def test_a_crash_during_our_login_loses_no_service(sandbox):
    entrypoint = sandbox.sidecar().start()
    daemon = sandbox.tailscaled.daemon
    with daemon.lock:
        daemon.edit_prefs({"AdvertiseServices": ["svc:by-hand"]})
    sandbox.tailnet.is_rate_limiting = True
    sandbox.tailnet.device.expired = True
    entrypoint.await_log("No longer advertising svc:by-hand")
    sandbox.tailscaled.kill()
    sandbox.tailnet.device.expired = False
    sandbox.tailnet.is_rate_limiting = False
    soon(lambda: sandbox.tailscaled.starts == 2)
    entrypoint.await_ready()
    soon(lambda: sandbox.tailscaled.advertised == ["svc:by-hand"])


def test_nothing_is_advertised_again_during_the_drain(sandbox):
    files = with_serve_file(sandbox, "svc:db")
    entrypoint = sandbox.use_config_file(AdvertiseServices=["svc:db"]).start(CONTAINERBOOT_DRAIN="5s").await_ready()
    entrypoint.signal()
    entrypoint.await_log("Withdrew svc:db")
    sandbox.configure(AdvertiseServices=["svc:db", "svc:wiki"])
    files.put("serve.json", serving("svc:db", "svc:wiki"))
    throughout(lambda: sandbox.tailscaled.advertised == [], 1)
    sandbox.tailscaled.exit(0)
