"""An entrypoint for Tailscale container images. Its modules are not an API."""

__version__ = "0.2.0"
__commit__ = ""  # The Dockerfile and default.nix fill it in.
