"""The groups of rules for a small MTU and for resets."""

from containerboot.base.addresses import FAMILIES
from containerboot.forward.rule_group import Hook, RuleGroup
from containerboot.forward.syntax import Place, suffix

_IP_AND_TCP_BYTES = {4: 40, 6: 60}
_PRIORITY = -152  # Ahead of our forwarding rules.


def segment_limit(tunnel: str, packet_bytes: int) -> RuleGroup:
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
        Hook("filter", hook, _PRIORITY): [
            f'meta nfproto ipv{each} {link} "{tunnel}" {nft_clamp} {size}' for each, size in sizes.items()
        ]
        for hook, link in (("prerouting", "iifname"), ("postrouting", "oifname"))
    }
    return RuleGroup(f"containerboot_mss{suffix(tunnel)}", nft, legacy, needs_ipv6=False)


def resets(tunnel: str, *, only_backends: bool) -> RuleGroup:
    """Answer each TCP packet that is forwarded through the tunnel with a reset."""
    legacy_match, nft_match = (" -m conntrack --ctdir REPLY", " ct direction reply") if only_backends else ("", "")
    rules = [f"{link} {tunnel} -p tcp{legacy_match} -j REJECT --reject-with tcp-reset" for link in ("-i", "-o")]
    nft = [f'{link} "{tunnel}" meta l4proto tcp{nft_match} reject with tcp reset' for link in ("iifname", "oifname")]
    legacy = {each: {Place("filter", "FORWARD", f"CB-RESET{suffix(tunnel)}"): rules} for each in FAMILIES}
    return RuleGroup(
        f"containerboot_reset{suffix(tunnel)}", {Hook("filter", "forward", _PRIORITY): nft}, legacy, needs_ipv6=False
    )
