"""The state Secret and Events."""
