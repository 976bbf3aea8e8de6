"""Why a busy peer is reached through a relay."""

from containerboot.tailscale.localapi import PeerStatus

BUSY_BYTES = 300_000  # Between two looks. Keep-alives and a shell stay far below it.


def why_relayed(peer: PeerStatus, stun_before: tuple[int, int], stun: tuple[int, int]) -> str:
    """Give the likely cause, by whether tailscaled's probes have been answered since `stun_before`."""
    (sent_before, answered_before) = stun_before
    (sent, answered) = stun
    if not answered or (sent > sent_before and answered == answered_before):
        cause = "UDP from this node gets no answer. Let it send UDP to any address, in network policies and firewalls."
    else:
        cause = (
            "UDP works here, so the peer's network blocks it, or both ends are behind a hard NAT. Run"
            " `tailscale netcheck` on both; open a UDP port to one of them, or set up a peer relay."
        )
    return f"Traffic with {peer.shown_name} goes through the relay {peer.relay}, which is slow. {cause}"
