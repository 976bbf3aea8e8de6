"""--accept-routes in kernel mode: an accepted route never takes the container's own traffic.

tailscaled's table comes before the main one, so a peer that advertises the cluster's range would get our replies to
clients and our calls to the API server. `plan` has routing rules that come ahead of it, `apply` writes them, and
`feature` keeps them in force. On a host's network we write none, and only name the route.
"""
