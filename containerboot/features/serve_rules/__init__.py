"""CONTAINERBOOT_SERVE: a serve config in one line, which settings/serve_rules.py reads.

`plan` lays the rules over what a person has stored, `apply` writes that and records it, and `feature` has the loops.
"""
