"""The operator's sites and forwards as a workstation sees them, for `why` and `fleet --sites`. Nothing may need Linux.

find.py finds a site, view.py reads the cluster, and chain.py walks the links: those before the proxy are in
backends.py, and the others in proxy.py.
"""
