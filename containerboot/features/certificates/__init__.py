"""TLS certificates. tailscaled orders and stores them; these files decide when, and look after the results.

`ordering` runs a `keeper` for each domain, by its `schedule`. `check` finds the Services that lack theirs, and
`refresh` restarts a tailscaled that holds on to an old one. `directory` writes them out for an app. `stored` warns of
one that ends soon, which `expiry` reads. `secrets` follows the Secrets of a group's. `facts` is what they share.
"""
