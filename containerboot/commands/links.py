"""The links of a site's chain, and the link that each trouble and notice belongs to. `why` and `doctor` share them."""

from containerboot.base.troubles import Kind, Topic

CONFIG = "config"
TARGET = "target"
CERTIFICATE = "certificate"
ADVERTISED = "advertised"
APPROVED = "approved"
VISITS = "visits"

_TOPICS = {
    CONFIG: (Topic.CONFIG, Topic.SERVE, Topic.INGRESS, Topic.SERVICES),
    TARGET: (Topic.EGRESS, Kind.EGRESS_TARGET),
    CERTIFICATE: (Topic.CERTIFICATE, Topic.CERTIFICATES, Topic.CERT_DIR, Topic.HTTPS, Kind.CERTIFICATE_EXPIRY),
    ADVERTISED: (Topic.ADVERTISE, Kind.FAILOVER),
    APPROVED: (Kind.SERVICE_APPROVAL, Kind.ROUTE_APPROVAL, Kind.EXIT_NODE_APPROVAL, Kind.FUNNEL),
    VISITS: (Kind.VISITS, Kind.BACKEND),
}
LINK_OF = {str(topic): link for link, topics in _TOPICS.items() for topic in topics}  # Any other is the node's own.
