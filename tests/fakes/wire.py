"""How each release of tailscaled words its status and its event bus."""

import copy
import queue
from typing import NamedTuple

from tests.lab.tailnet import prefixes

OLD, NEW, STRICT = "1.94.2", "1.102.5", "1.106.4"
CAPABILITIES = {OLD: 131, NEW: 142, STRICT: 152}
STATES = ["NoState", "InUseOtherUser", "NeedsLogin", "NeedsMachineAuth", "Stopped", "Starting", "Running"]
_STATE, _PREFS, _NETMAP, _HEALTH, _RATE_LIMIT, _PEERS, _STATUS = 2, 4, 8, 128, 256, 4096, 16384


class Map(NamedTuple):
    own: object
    peers: list
    dns: dict

    @classmethod
    def of(cls, tailnet, device):
        return copy.deepcopy(cls(device, tailnet.peers, tailnet.dns_for(device)))


def node(device):
    fields = {"ID": device.number, "StableID": device.id, "Name": device.fqdn}
    if device.services:
        fields["CapMap"] = {"service-host": [device.services]}
    return fields | {"Addresses": prefixes(device.addresses), "AllowedIPs": device.allowed_ips}


def _netmap(netmap):
    return {"SelfNode": node(netmap.own), "Peers": [*map(node, netmap.peers)], "DNS": netmap.dns}


def status(daemon, *, peers=True):
    def describe(device, *, online=False):
        fields = {"ID": device.id, "DNSName": device.fqdn, "TailscaleIPs": device.addresses, "Online": online}
        fields |= {"AllowedIPs": device.allowed_ips, "InNetworkMap": True}
        return fields | ({"NodeID": device.number} if daemon.version != OLD else {})

    answer = {
        "Version": daemon.version,
        "BackendState": daemon.state,
        "AuthURL": daemon.auth_url,
        "Self": {"ID": "", "DNSName": "", "TailscaleIPs": None, "Online": False, "InNetworkMap": False},
        "Peer": None,
        "CertDomains": None,
    }
    if daemon.stable_id:
        answer["HaveNodeKey"] = True
    if netmap := daemon.map:
        answer |= {"Self": describe(netmap.own, online=daemon.is_online), "CertDomains": netmap.dns["CertDomains"]}
        if peers:
            answer["Peer"] = {f"nodekey:{peer.number:064x}": describe(peer) for peer in netmap.peers} or None
        if any(peer.id == daemon.prefs["ExitNodeID"] for peer in netmap.peers):
            answer["ExitNodeStatus"] = {"ID": daemon.prefs["ExitNodeID"]}
        if daemon.version != OLD:
            answer["ExtraRecords"] = netmap.dns["ExtraRecords"]
    return answer


def health(daemon):
    return {"Warnings": {code: {"Text": text} for code, text in daemon.warnings.items()} or None}


def refuses_mask(version, mask):
    if version == STRICT and mask & (_NETMAP | _RATE_LIMIT):
        return True
    return version != OLD and bool(mask & 65536 or (mask & _RATE_LIMIT and mask & (4096 | 8192 | 16384 | 32768)))


class Watch:
    """One client of the bus."""

    def __init__(self, daemon, mask):
        self._version, self._mask = daemon.version, mask
        self._messages = queue.SimpleQueue()
        first = {}
        if mask & _STATE:
            first["State"] = STATES.index(daemon.state)
        if mask & _PREFS:
            first["Prefs"] = daemon.prefs
        if mask & _HEALTH:
            first["Health"] = health(daemon)
        if mask & _NETMAP and daemon.map:
            first["NetMap"] = _netmap(daemon.map)
            if daemon.version != OLD:
                first["SelfChange"] = node(daemon.map.own)
        if mask & _STATUS and daemon.version != OLD:
            first["InitialStatus"] = status(daemon, peers=daemon.version == NEW or mask & _PEERS)
        if first:
            self.send(first)

    def __iter__(self):
        return iter(self._messages.get, None)

    def send(self, message):
        self._messages.put(copy.deepcopy(message))

    def end(self):
        self._messages.put(None)

    def send_map(self, before, after):
        if self._version == OLD:
            self.send({"NetMap": _netmap(after)})
            return
        is_whole = before is None or (before.own, before.dns) != (after.own, after.dns)
        known = before.peers if before else []
        message = {"SelfChange": node(after.own)} if is_whole else {}
        if self._mask & _PEERS:
            message["PeersChanged"] = [node(peer) for peer in after.peers if is_whole or peer not in known]
            if not is_whole or self._version == STRICT:
                message["PeersRemoved"] = sorted({p.number for p in known} - {p.number for p in after.peers})
        if message := {name: value for name, value in message.items() if value}:
            self.send(message)
