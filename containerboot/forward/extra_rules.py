"""Rules beside a Ruleset, each set in chains or a table of its own, in the words of both backends."""

from collections.abc import Mapping
from typing import NamedTuple

from containerboot.base.addresses import FAMILIES
from containerboot.forward.listing import Chains
from containerboot.forward.syntax import IPTABLES, Place, suffix

_IP_AND_TCP_BYTES = {4: 40, 6: 60}


class ExtraRules(NamedTuple):
    legacy: Mapping[int, Mapping[Place, list[str]]]  # By family.
    table: str
    nft: Mapping[str, list[str]]  # By hook.

    @property
    def places(self) -> list[Place]:
        return list(self.legacy[4])

    def has_trace_in(self, chains: Chains, backend: str) -> bool:
        if backend == IPTABLES:
            return any(name == place.chain for _, name in chains for place in self.places)
        return any(table == f"inet {self.table}" for table, _ in chains)

    def is_whole_in(self, chains: Chains, backend: str) -> bool:
        """Return whether the rules are there. Legacy IPv6 is not judged, since a kernel may lack it."""
        if backend != IPTABLES:
            return all(len(chains.get((f"inet {self.table}", hook), ())) > 1 for hook in self.nft)
        return all(
            chains.get((f"4 {table}", chain)) and f"-j {chain}" in chains.get((f"4 {table}", hook), ())
            for table, hook, chain in self.places
        )


def segment_limit(tunnel: str, packet_bytes: int) -> ExtraRules:
    """Make both ends of each TCP connection through the tunnel keep their packets to this size."""
    inwards = Place("mangle", "PREROUTING", f"CB-MSS-IN{suffix(tunnel)}")
    outwards = Place("mangle", "POSTROUTING", f"CB-MSS-OUT{suffix(tunnel)}")
    sizes = {each: packet_bytes - _IP_AND_TCP_BYTES[each] for each in FAMILIES}
    clamp = "-p tcp -m tcp --tcp-flags SYN,RST SYN -j TCPMSS --set-mss"
    legacy = {
        each: {inwards: [f"-i {tunnel} {clamp} {size}"], outwards: [f"-o {tunnel} {clamp} {size}"]}
        for each, size in sizes.items()
    }
    nft_clamp = "tcp flags & (syn | rst) == syn tcp option maxseg size set"
    nft = {
        hook: [f'meta nfproto ipv{each} {link} "{tunnel}" {nft_clamp} {size}' for each, size in sizes.items()]
        for hook, link in (("prerouting", "iifname"), ("postrouting", "oifname"))
    }
    return ExtraRules(legacy, f"containerboot_mss{suffix(tunnel)}", nft)


def resets(tunnel: str, *, only_backends: bool) -> ExtraRules:
    """Answer each TCP packet that is forwarded through the tunnel with a reset."""
    legacy_match, nft_match = (" -m conntrack --ctdir REPLY", " ct direction reply") if only_backends else ("", "")
    rules = [f"{link} {tunnel} -p tcp{legacy_match} -j REJECT --reject-with tcp-reset" for link in ("-i", "-o")]
    nft = [f'{link} "{tunnel}" meta l4proto tcp{nft_match} reject with tcp reset' for link in ("iifname", "oifname")]
    legacy = {each: {Place("filter", "FORWARD", f"CB-RESET{suffix(tunnel)}"): rules} for each in FAMILIES}
    return ExtraRules(legacy, f"containerboot_reset{suffix(tunnel)}", {"forward": nft})
