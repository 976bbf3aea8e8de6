"""Serve config, advertised Services and their certificates."""
