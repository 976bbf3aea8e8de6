"""Carrying traffic inside the container's limits, and saying which has run out.

`plan` chooses the settings of tailscaled's runtime, and `prepare` takes them and a sysctl to each launch. Those two
load before the launch, so they have no asyncio. `receive_buffers` shrinks tailscaled's sockets, `gauges` reads what is
left, and `feature` has the loops of both.
"""
