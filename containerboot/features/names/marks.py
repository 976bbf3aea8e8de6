"""What the resolver's rules and the kill switch's agree on."""

from containerboot.base.addresses import Address

DNS_PORT = 53
RESOLVER_MARK = 0x20000000  # On the resolver's own queries, which must not be sent back to it.
LOOPBACK = {4: Address("127.0.0.1"), 6: Address("::1")}  # Where the resolver listens.
DOCKER_RESOLVER = Address("127.0.0.11")
TAILSCALE_RESOLVERS = (Address("100.100.100.100"), Address("fd7a:115c:a1e0::53"))
