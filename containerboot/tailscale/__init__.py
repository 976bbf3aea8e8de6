"""tailscaled: its process, LocalAPI, CLI, bus, login and config file."""
