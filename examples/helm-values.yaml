# For Tailscale's tailscale-operator chart: switches every proxy to this image. A `digest` wins over the tag.
proxyConfig:
  image: {repository: registry.example.com/containerboot, tag: 0.2.0}
