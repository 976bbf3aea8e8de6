# `app` reaches the internet through the exit node `gate` or not at all. It still reaches other containers by address.
services:
  tailscale:
    image: registry.example.com/containerboot:0.1.0
    environment:
      TS_AUTHKEY: ${TS_AUTHKEY}
      TS_HOSTNAME: fetcher
      TS_STATE_DIR: /var/lib/tailscale
      TS_USERSPACE: "false"
      TS_EXTRA_ARGS: --exit-node=gate
      TS_ACCEPT_DNS: "true"  # Otherwise Docker looks the app's names up, outside the tunnel.
      CONTAINERBOOT_KILL_SWITCH: "true"
    cap_add: [NET_ADMIN]
    devices: [/dev/net/tun]
    healthcheck:
      test: [CMD, containerbootctl, health]
      interval: 5s
      start_period: 60s
    volumes:
      - state:/var/lib/tailscale
    restart: unless-stopped
  app:
    image: curlimages/curl
    command: [https://example.com]
    network_mode: service:tailscale
    depends_on:
      tailscale: {condition: service_healthy}
volumes:
  state:
