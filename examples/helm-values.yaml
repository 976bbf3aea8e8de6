# For Tailscale's tailscale-operator chart: switches every proxy to this image. A `digest` wins over the tag.
# Apply watch.yaml beside it, so that a new Service on a ProxyGroup answers in seconds.
proxyConfig:
  image: {repository: registry.example.com/containerboot, tag: 0.2.0}
