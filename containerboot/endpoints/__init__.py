"""What the entrypoint answers over HTTP and on its report socket."""
