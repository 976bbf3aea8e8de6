"""How Tailscale's releases differ: here what each can do, and in `news` each form of its event bus.

A release is known by its capability version. One that is newer than any here is treated as the newest.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

RELEASES = {131: "v1.94", 133: "v1.96", 138: "v1.98", 141: "v1.100", 142: "v1.102", 148: "v1.104", 152: "v1.106"}
OLDEST = min(RELEASES)
NEWEST = max(RELEASES)
KNOWN_RELEASES = f"{RELEASES[OLDEST]} to {RELEASES[NEWEST]}"

RATE_LIMITED = "node registration rate limited"  # From v1.98, for a 429. From v1.104, also for a 503.

# The config file's fields, and their JSON type where tailscaled takes only one.
_CONFIG_FIELDS: Mapping[str, type] = {
    **dict.fromkeys(("Version", "ServerURL", "AuthKey", "OperatorUser", "Hostname", "ExitNode", "NetfilterMode"), str),
    **dict.fromkeys(("AdvertiseRoutes", "AdvertiseServices", "StaticEndpoints"), list),
    **dict.fromkeys(("AppConnector", "AutoUpdate", "ServeConfigTemp"), dict),
    **dict.fromkeys(("Locked", "Enabled", "AcceptDNS", "AcceptRoutes", "AllowLANWhileUsingExitNode"), object),
    **dict.fromkeys(("DisableSNAT", "NoStatefulFiltering", "PostureChecking", "RunSSHServer"), object),
    **dict.fromkeys(("RunWebClient", "ShieldsUp"), object),
}
_CONFIG_FIELDS_AFTER_OLDEST: Mapping[str, type] = {
    **dict.fromkeys(("AdvertiseExitNode", "RemoteConfig"), object),
    "RelayServerPort": int,
    "RelayServerStaticEndpoints": list,
}
_FLAGS_SINCE = {"auth-exchange-attempts": 152}
_SAME_CONFIG_FORMAT = range(142, 152 + 1)
# Bits of a watch's mask.
_STATE = 2
_PREFS = 4
_NETMAP = 8
_HEALTH = 128
_PEER_CHANGES = 4096
_STATUS = 16384


class Generation(NamedTuple):
    capability: int
    version: str = ""

    def __str__(self) -> str:
        return f"tailscaled {self.version or 'of unknown version'} (capability {self.capability})"

    @property
    def is_newer_than_known(self) -> bool:
        return self.capability > NEWEST

    def watch_mask(self, *, peers: bool) -> int:
        """Return the mask for a watch. v1.104 refuses the network map's bit, and older ones ignore new bits."""
        first_map = _STATUS if self.capability >= 141 else _NETMAP
        return _STATE + _PREFS + _HEALTH + first_map + (_PEER_CHANGES if peers else 0)

    @property
    def trusted_messages(self) -> int | None:
        """After how many messages a watch must be renewed; None for never.

        An older daemon silently drops messages while 128 are queued for us. After any drop we still read those 128,
        so a watch that ends sooner than that is always followed by a fresh, whole first message.
        """
        return 100 if self.capability < 142 else None

    @property
    def has_certificate_status(self) -> bool:
        return self.capability >= 152

    @property
    def follows_shared_certificates(self) -> bool:
        """Whether a replica that only reads certificates finds a renewed one with no leave to list Secrets."""
        return self.capability >= 152

    @property
    def reports_deletion(self) -> bool:
        """Whether tailscaled tells when its device is deleted. An older one says nothing for eight minutes."""
        return self.capability >= 152

    @property
    def config_fields(self) -> Mapping[str, type]:
        return {**_CONFIG_FIELDS, **(_CONFIG_FIELDS_AFTER_OLDEST if self.capability > OLDEST else {})}

    def choose_config(self, offered: Collection[int]) -> int | None:
        """Choose the N of `cap-N.hujson`. A PeerRelay is offered only its operator's, which may be above ours."""
        if usable := [each for each in offered if each <= self.capability]:
            return max(usable)
        alike = _SAME_CONFIG_FORMAT if self.capability in _SAME_CONFIG_FORMAT else ()
        return min((each for each in offered if each in alike), default=None)

    def takes_flag(self, name: str) -> bool:
        return self.capability >= _FLAGS_SINCE.get(name, 0)


def release_with(capability: int) -> str:
    """Name the first release that has this capability."""
    return next((name for known, name in RELEASES.items() if known >= capability), f"newer than {RELEASES[NEWEST]}")
