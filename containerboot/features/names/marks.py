"""What the resolver's rules and the kill switch's agree on."""

from containerboot.base.addresses import Address

DNS_PORT = 53
RESOLVER_MARK = 0x20000000  # On the resolver's own queries, which must not be sent back to it.
OWN_QUERY_MARK = 0x40000000  # On those of tailscaled, its CLI and the entrypoint.
PORTS = range(65153, 65253)  # It listens on the first that is free. They are above those that clients get.
LOOPBACK = {4: Address("127.0.0.1"), 6: Address("::1")}  # Where the resolver listens.
DOCKER_RESOLVER = Address("127.0.0.11")
TAILSCALE_RESOLVERS = (Address("100.100.100.100"), Address("fd7a:115c:a1e0::53"))
