"""CONTAINERBOOT_SERVE: a serve config in a few words, which settings/serve_words.py reads.

`plan` lays the words over what a person has stored, `apply` writes that and records it, and `feature` has the loops.
"""
