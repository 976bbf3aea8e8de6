"""An entrypoint for Tailscale container images. Its modules are not an API."""

__version__ = "0.1.0"
__commit__ = ""  # The Dockerfile and default.nix fill it in.
