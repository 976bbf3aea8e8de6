"""The stand-in control server and CA. A test steers them by setting attributes, and the daemon follows."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

from tests.lab.tailnet import AUTH_KEY, DOMAIN, prefixes

LOGIN_URL = "http://control.invalid/auth/0123"


@dataclass
class Device:
    number: int
    name: str
    addresses: list
    routes: list = field(default_factory=list)
    services: dict = field(default_factory=dict)  # Those that it is approved for, with their addresses.
    approved: bool = True
    expired: bool = False
    deleted: bool = False

    @property
    def id(self):
        return f"nSTANDIN{self.number}"

    @property
    def fqdn(self):
        return f"{self.name}.{DOMAIN}."

    @property
    def ipv4(self):
        return self.addresses[0]

    @property
    def allowed_ips(self):
        return [*prefixes(self.addresses), *self.routes]


class Tailnet:
    url = "http://control.invalid"

    def __init__(self):
        self.devices = []  # All that ever registered.
        self.peers = []
        self.records = {}  # Extra DNS records: a name to its addresses.
        self.keys = {AUTH_KEY}  # The auth keys that it accepts.
        self.is_reachable = True
        self.is_rate_limiting = False
        self.needs_approval = False
        self.person_has_logged_in = False
        self.has_https = True
        self.service_domains = []  # Names that a node may get certificates for, beside its own.
        self.certificate_orders = []
        self.certificate_refusal = None  # A serving.Answer.
        self.certificates_expire = datetime(2049, 1, 1, tzinfo=UTC)

    @property
    def device(self):
        (only,) = self.devices
        return only

    def _new(self, name, routes=()):
        number = 1 + max((each.number for each in (*self.devices, *self.peers)), default=0)
        addresses = [f"100.64.0.{number}", f"fd7a:115c:a1e0:ab12:4843:cd96:6240:{number:x}"]  # As in the lab.
        return Device(number, name, addresses, list(routes))

    def register(self, name):
        device = self._new(name)
        device.approved = not self.needs_approval
        self.devices.append(device)
        return device

    def add_peer(self, name, routes=()):
        self.peers.append(self._new(name, routes))
        return self.peers[-1]

    def find(self, stable_id):
        return next((device for device in self.devices if device.id == stable_id), None)

    def dns_for(self, device):
        records = [{"Name": name, "Value": each} for name, listed in self.records.items() for each in listed]
        domains = [*self.service_domains, device.fqdn.rstrip(".")][::-1] if self.has_https else None
        return {"CertDomains": domains, "ExtraRecords": records or None}
