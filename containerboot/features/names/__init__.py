"""A small DNS resolver in the container's network, for where one server cannot be asked for every name.

Behind the kill switch, the container's server may see only its own network's names. With TS_ACCEPT_DNS, tailscaled's
resolver does not know those. `rules` sends queries to the sockets of `listeners`, and `server` reads them. `plan` says
who is asked for a name, `resolver` asks them by way of `upstream`, and `feature` keeps all in force.
"""
