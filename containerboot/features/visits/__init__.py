"""What becomes of real visits, and a notice for each site or forward whose visits mostly fail.

Only failures are listened for. The first one opens a *doubt* (plan.py), and passes are counted while that lasts, so a
proxy that is well pays next to nothing. served.py has the evidence for sites, and forwarded.py that for forwards.
"""
