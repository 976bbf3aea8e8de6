"""Rules that are not ours and that drop this node's traffic. We change none of them, so each becomes a trouble."""

import re
from collections.abc import Iterator, Set
from socket import inet_aton

from containerboot.base.addresses import TAILNET_RANGES, family, is_in_tailnet_range
from containerboot.forward.listing import POLICY_DROP, Chains

_FAMILIES = {"4": {4}, "ip": {4}, "6": {6}, "ip6": {6}, "inet": {4, 6}}
# Such a rule lets none of the tunnel's new connections through. Docker's and podman's are all of these kinds.
_FOR_OTHERS = re.compile(
    r"""(?<!! )(?:-[io]|\b[io]ifname) "?(?:docker|br-|podman|cni|virbr)"""
    r"""|(?:(?<!! )--(?:ct)?state|ct state) (?!!)(?!.*new)""",
    re.IGNORECASE,
)


def forward_policies(chains: Chains, families: Set[int], tunnel: str) -> dict[str, str]:
    """Say for each chain that drops all that we forward in these families how to open it.

    A chain with any rule that might accept our traffic is given the benefit of the doubt.
    """
    found = {}
    for (table, chain), rules in chains.items():
        kind, _, name = table.partition(" ")
        if not (rules and POLICY_DROP in rules[0] and _FAMILIES.get(kind, set()) & families):
            continue
        is_legacy = kind in ("4", "6")
        if (chain == "FORWARD" if is_legacy else " hook forward " in rules[0]) and not _may_accept(
            chains, table, chain
        ):
            if is_legacy:
                program = "iptables-legacy" if kind == "4" else "ip6tables-legacy"
                which = f"The FORWARD chain of {program}"
                fix = f"`{program} -t {name} -I FORWARD -i {tunnel} -j ACCEPT`, and the same with -o"
            else:
                which = f"The chain {chain} of the nftables table `{table}`"
                fix = f"`nft insert rule {table} {chain} iifname {tunnel} accept`, and the same with oifname"
            if name == "filter" and kind != "inet":  # tailscaled would put its own rules there.
                fix += f"; or set TS_DEBUG_FIREWALL_MODE={'iptables' if is_legacy else 'nftables'}"
            found[f"{table} {chain}"] = f"{which} has a policy of drop, so nothing is forwarded. Run {fix}."
    return found


def _may_accept(chains: Chains, table: str, first: str) -> bool:
    seen = {first}
    waiting = [first]
    while waiting:
        for rule in chains.get((table, waiting.pop()), ()):
            if not _FOR_OTHERS.search(rule):
                if re.search(r"\b(?:accept|queue|nfqueue|vmap)\b", rule, re.IGNORECASE):
                    return True
                for target in set(re.findall(r"(?:-[jg]|jump|goto) (\S+)", rule)) - seen:
                    seen.add(target)
                    waiting.append(target)
    return False


def overlaps_tailnet(route: str) -> bool:
    """Return whether this address, or the whole of this route, is in the range of the tailnet's IPv4 addresses."""
    address, _, bits = route.partition("/")
    return family(address) == 4 and int(bits or 32) >= 10 and is_in_tailnet_range(inet_aton(address))


def chains_dropping_tailnet_range(chains: Chains) -> Iterator[str]:
    """Name tailscaled's chains that drop what comes from the tailnet's range by any other link than the tunnel."""
    for (_, chain), rules in chains.items():
        if chain in ("ts-input", "ts-forward") and any(
            TAILNET_RANGES[0] in rule and rule.lower().endswith("drop") for rule in rules
        ):
            yield chain
