#!/bin/sh
# Older manifests start the image as /tailscale/run.sh. Like Tailscale's, it ignores its arguments.
exec containerboot
