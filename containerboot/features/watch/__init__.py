"""An operator's Pod takes its files from the API server, without waiting for the kubelet.

`plan` says which version of a file is the newest, `file` keeps one file at that, and `feature` has the objects.
"""
