"""Which Tailscale Services this node advertises. Nothing outside this folder writes that pref or reloads the config.

`plan` says which Services those are, `apply` is the one loop that writes, and `feature` is what others may ask of it.
"""
