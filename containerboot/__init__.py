"""An entrypoint for Tailscale container images. Its modules are not an API."""

__version__ = "0.1.0"
