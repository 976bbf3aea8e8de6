"""The parts of a rule, each in the syntax of iptables and of nftables, so that a rule is written once for both."""

from collections.abc import Mapping
from typing import NamedTuple

from containerboot.base.addresses import FAMILIES, family, join_host_port
from containerboot.forward.rule_group import Hook, RuleGroup
from containerboot.forward.syntax import Place, nft_family

PROTOCOLS = ("udp", "tcp")


class Phrase(NamedTuple):
    legacy: str
    nft: str
    family: int = 0  # 0 means both.


RETURN = Phrase("-j RETURN", "return")
DROP = Phrase("-j DROP", "drop")
MASQUERADE = Phrase("-j MASQUERADE", "masquerade")
IS_NEW = Phrase("-m conntrack --ctstate NEW", "ct state new")
IS_SENT_HERE = Phrase("-m owner --socket-exists", "meta skuid >= 0")  # By a socket of this network, and not forwarded.


def rule(*phrases: Phrase) -> Phrase:
    legacy = " ".join(each.legacy for each in phrases)
    return Phrase(legacy, " ".join(each.nft for each in phrases), max(each.family for each in phrases))


def to(addresses: str) -> Phrase:
    return Phrase(f"-d {addresses}", f"{nft_family(addresses)} daddr {addresses}", family(addresses))


def coming_from(addresses: str) -> Phrase:
    return Phrase(f"-s {addresses}", f"{nft_family(addresses)} saddr {addresses}", family(addresses))


def leaving_by(link: str) -> Phrase:
    return Phrase(f"-o {link}", f'oifname "{link}"')


def arriving_by(link: str) -> Phrase:
    return Phrase(f"-i {link}", f'iifname "{link}"')


def to_port(protocol: str, first: int, last: int = 0) -> Phrase:
    legacy, nft = (f"{first}:{last}", f"{first}-{last}") if last else (first, first)
    return Phrase(f"-p {protocol} -m {protocol} --dport {legacy}", f"{protocol} dport {nft}")


def marked(mark: int, mask: int) -> Phrase:
    return Phrase(f"-m mark --mark {mark:#x}/{mask:#x}", f"meta mark & {mask:#x} == {mark:#x}")


def set_mark(mark: int, mask: int) -> Phrase:
    kept = f"meta mark set meta mark & {0xFFFFFFFF ^ mask:#x}"
    return Phrase(f"-j MARK --set-xmark {mark:#x}/{mask:#x}", f"{kept} | {mark:#x}" if mark else kept)


def by_group(group: int) -> Phrase:
    return Phrase(f"-m owner --gid-owner {group}", f"meta skgid {group}")


def send_to(address: str, port: int = 0) -> Phrase:
    target = join_host_port(address, port) if port else address
    return Phrase(f"-j DNAT --to-destination {target}", f"dnat {nft_family(address)} to {target}", family(address))


def as_group(table: str, chains: Mapping[tuple[Hook, Place], list[Phrase]], *, needs_ipv6: bool = True) -> RuleGroup:
    """Make a group of each chain's rules. A chain is a hook of nftables, and a place in the legacy tables."""
    nft = {hook: [each.nft for each in rules] for (hook, _), rules in chains.items()}
    legacy = {
        wanted: {
            place: [each.legacy for each in rules if each.family in (0, wanted)] for (_, place), rules in chains.items()
        }
        for wanted in FAMILIES
    }
    return RuleGroup(table, nft, legacy, needs_ipv6)
