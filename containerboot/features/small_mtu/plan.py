"""The firewall rules that fit TCP to a small MTU."""

from containerboot.base.addresses import FAMILIES
from containerboot.forward.rule_group import Hook, RuleGroup
from containerboot.forward.syntax import Place, suffix

_IP_AND_TCP_BYTES = {4: 40, 6: 60}
_PRIORITY = -152  # Ahead of our forwarding rules.


def segment_limit(tunnel: str, packet_bytes: int) -> RuleGroup:
    """Make both ends of each TCP connection through the tunnel keep their packets to this size."""
    inwards = Place("mangle", "PREROUTING", f"CB-MSS-IN{suffix(tunnel)}")
    outwards = Place("mangle", "POSTROUTING", f"CB-MSS-OUT{suffix(tunnel)}")
    sizes = {ip_version: packet_bytes - _IP_AND_TCP_BYTES[ip_version] for ip_version in FAMILIES}
    clamp = "-p tcp -m tcp --tcp-flags SYN,RST SYN -j TCPMSS --set-mss"
    legacy = {
        ip_version: {inwards: [f"-i {tunnel} {clamp} {size}"], outwards: [f"-o {tunnel} {clamp} {size}"]}
        for ip_version, size in sizes.items()
    }
    nft_clamp = "tcp flags & (syn | rst) == syn tcp option maxseg size set"
    nft = {
        Hook("filter", hook, _PRIORITY): [
            f'meta nfproto ipv{ip_version} {link} "{tunnel}" {nft_clamp} {size}' for ip_version, size in sizes.items()
        ]
        for hook, link in (("prerouting", "iifname"), ("postrouting", "oifname"))
    }
    return RuleGroup(f"containerboot_mss{suffix(tunnel)}", nft, legacy, needs_ipv6=False)
