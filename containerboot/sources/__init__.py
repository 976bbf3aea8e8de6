"""Loops that bring facts from outside into the Store."""
