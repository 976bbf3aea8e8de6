"""Carrying traffic inside the container's limits, and saying which has run out.

`plan` chooses the settings of tailscaled's runtime, `prepare` takes them and a sysctl to each launch, `gauges` reads
what is left, and `feature` gives the notices. The first two load before tailscaled's launch, so they have no asyncio.
"""
