# `app` reaches the internet through the exit node `gate` or not at all. It still reaches other containers by name.
services:
  tailscale:
    image: registry.example.com/containerboot:0.2.0
    environment:
      TS_AUTHKEY: ${TS_AUTHKEY}
      TS_HOSTNAME: fetcher
      TS_STATE_DIR: /var/lib/tailscale
      TS_EXTRA_ARGS: --exit-node=gate --exit-node-allow-lan-access
    cap_add: [NET_ADMIN]
    devices: [/dev/net/tun]
    volumes:
      - state:/var/lib/tailscale
    restart: unless-stopped
  app:
    image: curlimages/curl
    entrypoint: [sh, -c, "while true; do curl -sS http://example.com; sleep 10; done"]
    init: true
    network_mode: service:tailscale
    depends_on:
      tailscale: {condition: service_started, restart: true}
    restart: unless-stopped
volumes:
  state:
