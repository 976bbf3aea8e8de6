"""A Ruleset in the syntax of iptables and of nftables."""

from collections.abc import Mapping
from typing import NamedTuple

from containerboot.base.addresses import FAMILIES, family
from containerboot.forward.ruleset import Forward, Ruleset
from containerboot.settings.model import DEFAULT_TUNNEL

IPTABLES = "iptables"
NFTABLES = "nftables"
# Each hook that we use, with its iptables table. mangle goes first: a forward must not exist before its DROP.
HOOKS = {"FORWARD": "mangle", "POSTROUTING": "nat", "PREROUTING": "nat"}
_CHAINS = {"FORWARD": "CB-FORWARD", "POSTROUTING": "CB-SNAT", "PREROUTING": "CB-DNAT"}
# One step ahead of the usual priorities, so that rules left by Tailscale's entrypoint cannot shadow ours.
NFT_DNAT_PRIORITY = -101
_NFT_HOOKS = {
    "FORWARD": "type filter hook forward priority -151",
    "POSTROUTING": "type nat hook postrouting priority 99",
    "PREROUTING": f"type nat hook prerouting priority {NFT_DNAT_PRIORITY}",
}


class Place(NamedTuple):
    """A legacy chain of ours, and the built-in one that leads to it."""

    table: str
    hook: str
    chain: str


def suffix(tunnel: str) -> str:
    """Return the ending of our chains' and tables' names, so that two nodes on one network own different ones."""
    return "" if tunnel == DEFAULT_TUNNEL else f"-{tunnel}"


def iptables_chain(hook: str, tunnel: str) -> str:
    return _CHAINS[hook] + suffix(tunnel)


def place_of(hook: str, tunnel: str) -> Place:
    return Place(HOOKS[hook], hook, iptables_chain(hook, tunnel))


def nft_table(tunnel: str) -> str:
    return "containerboot" + suffix(tunnel)


def iptables_rules(rules: Ruleset, wanted: int) -> dict[str, list[str]]:
    """Return one family's rules at each hook."""
    tunnel = rules.tunnel
    targets = [target for target in rules.targets if family(target.address) == wanted]
    forward = []
    if wanted in rules.clamped:
        clamp = "-p tcp -m tcp --tcp-flags SYN,RST SYN -j TCPMSS --clamp-mss-to-pmtu"
        forward += [f"-o {tunnel} {clamp}", f"-i {tunnel} {clamp}"]
    if targets:
        # Every forwarded packet passes here, so healthy traffic leaves before the long list.
        forward += [f"-o {tunnel} -j RETURN", f"-i {tunnel} -j RETURN"]
        forward += [f"-d {target.address} -j DROP" for target in targets]
    if wanted in rules.parked_families:
        # The kernel stops tracking connections once no rule asks about them.
        return {"FORWARD": [*forward, "-m conntrack --ctstate DNAT -j RETURN"], "POSTROUTING": [], "PREROUTING": []}
    spared = []
    if rules.own_ports and rules.spares_own_ports(wanted):
        spared.append("-p tcp -m tcp --dport {}:{} ! --syn -j RETURN".format(*rules.own_ports))
    return {
        "FORWARD": forward,
        "POSTROUTING": [f"-d {target.address} -j SNAT --to-source {target.source}" for target in targets],
        "PREROUTING": spared
        + [_iptables_forward(rule, tunnel) for rule in rules.forwards if family(rule.to) == wanted],
    }


def _iptables_forward(rule: Forward, tunnel: str) -> str:
    match = f"-d {rule.destination}" if rule.destination else f"! -i {tunnel}"
    if rule.port:
        match += f" -p {rule.protocol} -m {rule.protocol} --dport {rule.port}"
    if rule.every > 1:
        match += f" -m statistic --mode nth --every {rule.every} --packet 0"
    return f"{match} -j DNAT --to-destination {rule.backend}"


def iptables_command(wanted: int, place: Place, rule: str) -> str:
    """Return a rule as the command that would add it, for people to read."""
    return f"{'iptables' if wanted == 4 else 'ip6tables'} -t {place.table} -A {place.chain} {rule}"


def iptables_listing(rules: Ruleset) -> list[str]:
    return [
        iptables_command(each, place_of(hook, rules.tunnel), rule)
        for each in FAMILIES
        for hook, listed in iptables_rules(rules, each).items()
        for rule in listed
    ]


def nft_rules(rules: Ruleset) -> dict[str, list[str]]:
    """Return both families' rules at each hook."""
    tunnel = f'"{rules.tunnel}"'
    clamp = "tcp flags & (syn | rst) == syn tcp option maxseg size set rt mtu"
    forward = [
        f"meta nfproto ipv{each} {direction} {tunnel} {clamp}"
        for each in sorted(rules.clamped)
        for direction in ("oifname", "iifname")
    ]
    if rules.targets:
        forward += [f"oifname {tunnel} return", f"iifname {tunnel} return"]
        forward += [f"{nft_family(target.address)} daddr {target.address} drop" for target in rules.targets]
    if rules.parked_families:
        return {"FORWARD": [*forward, "ct status dnat return"], "POSTROUTING": [], "PREROUTING": []}
    spared = (
        ["tcp dport {}-{} tcp flags & (syn | ack) != syn return".format(*rules.own_ports)] if rules.own_ports else []
    )
    return {
        "FORWARD": forward,
        "POSTROUTING": [
            f"{nft_family(target.address)} daddr {target.address} snat {nft_family(target.address)} to {target.source}"
            for target in rules.targets
        ],
        "PREROUTING": spared + [_nft_forward(rule, tunnel) for rule in rules.forwards],
    }


def nft_family(address: str) -> str:
    return "ip6" if family(address) == 6 else "ip"


def _nft_forward(rule: Forward, tunnel: str) -> str:
    if rule.destination:
        match = f"{nft_family(rule.to)} daddr {rule.destination}"
    else:
        match = f"meta nfproto ipv{family(rule.to)} iifname != {tunnel}"
    if rule.port:
        match += f" {rule.protocol} dport {rule.port}"
    if rule.every > 1:
        match += f" numgen inc mod {rule.every} == 0"
    return f"{match} counter dnat {nft_family(rule.to)} to {rule.backend}"


def nft_script(rules: Ruleset) -> list[str]:
    chains = {(hook.lower(), _NFT_HOOKS[hook]): listed for hook, listed in nft_rules(rules).items()}
    return nft_transaction(nft_table(rules.tunnel), chains)


def with_nft_family(table: str) -> str:
    """Return a table as nftables names it. Its family is inet, unless it names another, as "netdev x" does."""
    return table if " " in table else f"inet {table}"


def nft_transaction(name: str, chains: Mapping[tuple[str, str], list[str]]) -> list[str]:
    """Fill a table with chains, by name and hook. They are emptied and kept: a hook made anew can miss a packet."""
    table = with_nft_family(name)
    lines = [f"add table {table}", f"flush table {table}", f"table {table} {{"]
    for (chain, hook), listed in chains.items():
        lines += [f"  chain {chain} {{", f"    {hook}; policy accept;"]
        lines += [f"    {rule}" for rule in listed]
        lines.append("  }")
    return [*lines, "}"]
