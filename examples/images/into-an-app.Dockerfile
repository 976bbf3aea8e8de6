# Tailscale and this entrypoint inside an app's own image, which must be built on Debian 13.
# For `tailscaled` and `tailscale` alone, their two lines are enough, in any image.
ARG IMAGE=registry.example.com/containerboot:0.2.0
ARG BASE_IMAGE=docker.io/library/debian:trixie-slim
FROM ${IMAGE} AS containerboot

FROM ${BASE_IMAGE}
# Kernel mode also needs iptables, with `update-alternatives --set iptables /usr/sbin/iptables-legacy`.
RUN apt-get update --error-on=any \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates python3 \
    && rm -r /var/lib/apt/lists
COPY --from=containerboot /opt/containerboot /opt/containerboot
COPY --from=containerboot /usr/local/bin/containerboot /usr/local/bin/containerbootctl /usr/local/bin/
COPY --from=containerboot /usr/local/bin/tailscaled /usr/local/bin/tailscaled
RUN ln -s tailscaled /usr/local/bin/tailscale
# Put your app in place of `sleep`.
CMD ["sh", "-c", "containerboot & containerbootctl health --wait 60s && exec sleep infinity"]
