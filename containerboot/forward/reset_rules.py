"""The firewall rules that answer a forwarded connection with a reset."""

from containerboot.base.addresses import FAMILIES
from containerboot.forward.rule_group import Hook, RuleGroup
from containerboot.forward.syntax import Place, suffix

_PRIORITY = -152  # Ahead of our forwarding rules.


def resets(tunnel: str, *, only_backends: bool) -> RuleGroup:
    """Answer each TCP packet that is forwarded through the tunnel with a reset."""
    legacy_match, nft_match = (" -m conntrack --ctdir REPLY", " ct direction reply") if only_backends else ("", "")
    rules = [f"{link} {tunnel} -p tcp{legacy_match} -j REJECT --reject-with tcp-reset" for link in ("-i", "-o")]
    nft = [f'{link} "{tunnel}" meta l4proto tcp{nft_match} reject with tcp reset' for link in ("iifname", "oifname")]
    legacy = {each: {Place("filter", "FORWARD", f"CB-RESET{suffix(tunnel)}"): rules} for each in FAMILIES}
    return RuleGroup(
        f"containerboot_reset{suffix(tunnel)}", {Hook("filter", "forward", _PRIORITY): nft}, legacy, needs_ipv6=False
    )
