"""Serve configs: reading, planning and writing them, and probing their backends."""
