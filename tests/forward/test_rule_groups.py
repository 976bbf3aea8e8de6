"""Each lasting group of rules is put back after a flush, an edit in place, or another's rule ahead of it."""

import pytest

from tests.lab.internet import exit_node, isolate
from tests.lab.traffic import Backend
from tests.support.hurry import hurried
from tests.support.waiting import eventually, throughout

# The table, the built-in chain and our chain.
LEGACY_GROUPS = [
    ("mangle", "POSTROUTING", "CB-GUARD"),
    ("nat", "PREROUTING", "CB-UDP"),
    ("nat", "PREROUTING", "CB-DNAT"),
    ("mangle", "PREROUTING", "CB-MSS-IN"),
]
NFT_GROUPS = [
    ("containerboot_guard", "postrouting"),
    ("containerboot_guard_nat", "prerouting"),
    ("containerboot", "prerouting"),
    ("containerboot_mss", "prerouting"),
]


def node_with_every_group(lab, firewall):
    env = {"TS_USERSPACE": "false", "TS_DEBUG_FIREWALL_MODE": firewall, "CONTAINERBOOT_KILL_SWITCH": "true"}
    backend = lab.host()
    env["CONTAINERBOOT_SERVE"] = f"udp:53={backend.ipv4}:53 udp:54=[{backend.ipv6}]:53"
    pod = lab.sidecar(extra_args=f"--exit-node={exit_node(lab).device.ipv4}", **env)
    isolate(pod)
    pod.sh("ip link set eth0 mtu 1280")
    lab.own(Backend(pod, "app", ["::"]))
    return pod, pod.start(*hurried("lab firewall audit")).await_ready()


@pytest.mark.parametrize("tool", ["iptables-legacy", "ip6tables-legacy"])
def test_legacy_chains_are_repaired(lab, tool):
    pod, container = node_with_every_group(lab, "iptables")
    eventually(lambda: "-A CB-UDP -d" in pod.sh(f"{tool}-save"))
    throughout(lambda: "Something else changed" not in container.log, 2)  # tailscaled's own rules displace nothing.
    for table, hook, chain in LEGACY_GROUPS:
        run = f"{tool} -w -t {table}"
        as_written = pod.sh(f"{run} -S {chain}")

        def is_repaired(run=run, hook=hook, chain=chain, as_written=as_written):
            before, jump, _ = pod.sh(f"{run} -S {hook}").partition(f"-j {chain}")
            return jump and "--dport 9 " not in before and pod.sh(f"{run} -S {chain}") == as_written

        for harm in (f"-F {chain}", f"-R {chain} 1 -p udp --dport 9", f"-I {hook} -p udp --dport 9 -j ACCEPT"):
            pod.sh(f"{run} {harm}")
            eventually(is_repaired)
    container.await_ready()


def test_nftables_tables_are_repaired(lab):
    pod, container = node_with_every_group(lab, "nftables")
    for redirect in ("dnat ip to", "dnat ip6 to"):
        eventually(lambda redirect=redirect: redirect in pod.sh("nft list table inet containerboot_guard_nat"))
    for table, chain in NFT_GROUPS:
        listing = f"nft list table inet {table}"
        as_written = pod.sh(listing)
        for harm in ("delete table inet {table}", "replace rule inet {table} {chain} handle {last} udp dport 9"):
            last = pod.sh(f"nft -a list chain inet {table} {chain}").rpartition("# handle ")[2].split()[0]
            pod.sh("nft " + harm.format(table=table, chain=chain, last=last))
            eventually(lambda listing=listing, as_written=as_written: pod.sh(listing, check=False) == as_written)
    container.await_ready()
