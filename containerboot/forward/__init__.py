"""Forwarding in the kernel: services, rules and flows."""
