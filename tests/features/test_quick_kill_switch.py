"""The kill switch among the stand-ins: its rules, its health, and its sign to held apps. No packet is sent here."""

from containerboot.base.addresses import EXIT_ROUTES
from tests.fakes.entrypoint import soon

HOLD = "containerboot-kill-switch"


def behind_the_switch(sandbox, firewall):
    exit_node = sandbox.tailnet.add_peer("exit", EXIT_ROUTES)
    sandbox.shorten("kill switch").sidecar(
        TS_USERSPACE="false",
        TS_DEBUG_FIREWALL_MODE=firewall,
        TS_EXTRA_ARGS="--exit-node=exit",
        CONTAINERBOOT_KILL_SWITCH="true",
        CONTAINERBOOT_BYPASS="192.0.2.0/24",
    )
    return exit_node


def own_rules(sandbox, firewall):
    lines = sandbox.firewall.text(firewall).splitlines()
    return sorted(line for line in lines if "192.0.2.0/24" in line or "drop" in line.lower())


def test_the_network_is_closed_before_the_login_and_stays_so_after_a_stop(sandbox, firewall):
    behind_the_switch(sandbox, firewall)
    sandbox.tailnet.is_reachable = False
    entrypoint = sandbox.run().await_log("Node state")
    rules = own_rules(sandbox, firewall)
    assert any("192.0.2.0/24" in rule for rule in rules)
    assert any("drop" in rule.lower() for rule in rules)
    assert sandbox.kernel.kill_switch_actions.count(7) == 2
    assert not sandbox.kernel.is_bound(HOLD)
    assert entrypoint.stop() == 0
    assert own_rules(sandbox, firewall) == rules


def test_flushed_rules_are_put_back_and_the_node_is_unhealthy_while_they_cannot_be(sandbox, firewall):
    behind_the_switch(sandbox, firewall)
    entrypoint = sandbox.start().await_ready()
    soon(lambda: sandbox.kernel.is_bound(HOLD))
    rules = own_rules(sandbox, firewall)
    sandbox.firewall.drops_writes = True
    sandbox.firewall.flush()
    entrypoint.await_answer("/healthz", 503, "the kill switch's rules are being put back")
    soon(lambda: not sandbox.kernel.is_bound(HOLD))
    sandbox.firewall.drops_writes = False
    soon(lambda: own_rules(sandbox, firewall) == rules and sandbox.kernel.is_bound(HOLD))


def test_apps_are_held_while_the_peer_is_no_exit_node(sandbox):
    exit_node = behind_the_switch(sandbox, "iptables")
    entrypoint = sandbox.start().await_ready()
    exit_node.routes = []
    entrypoint.await_answer("/healthz", 503, "exit.lab.ts.net is no exit node now")
    soon(lambda: not sandbox.kernel.is_bound(HOLD))


def test_a_start_with_it_turned_off_removes_both_layers(sandbox, firewall):
    behind_the_switch(sandbox, firewall)
    assert sandbox.start().stop() == 0
    sandbox.start(CONTAINERBOOT_KILL_SWITCH="false", CONTAINERBOOT_BYPASS=None).await_log("Removed the kill switch")
    assert (own_rules(sandbox, firewall), sandbox.kernel.kill_switch_actions) == ([], [])
