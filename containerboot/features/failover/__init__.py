"""CONTAINERBOOT_FAILOVER: a replica leaves a Service to a sibling while only the sibling reaches its backends.

`plan` is the protocol and `reach` judges the probes, both with no I/O. `feature` runs their rounds, with what
`siblings` and `ports` have found.
"""
