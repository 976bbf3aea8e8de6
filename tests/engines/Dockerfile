# What stands in for the other images that the examples and the operator name. The context is the lab's Tailscale build.
ARG OUR_IMAGE
ARG BASE_IMAGE

# Tailscale's own entrypoint, as the default command, beside the same tailscaled and firewall tools.
FROM ${OUR_IMAGE} AS tailscale
RUN rm -r /usr/local/bin/containerboot* /opt/containerboot
COPY containerboot /usr/local/bin/containerboot
HEALTHCHECK NONE
ENTRYPOINT []
CMD ["/usr/local/bin/containerboot"]

FROM scratch AS operator
COPY k8s-operator /operator
ENV HOME=/tmp
ENTRYPOINT ["/operator"]

FROM ${BASE_IMAGE} AS curl
RUN apt-get update && apt-get install -y --no-install-recommends busybox-static curl && rm -r /var/lib/apt/lists \
    && mkdir -p /busybox/bin && mkdir -m 1777 /busybox/tmp && cp /usr/bin/busybox /busybox/bin/ \
    && chroot /busybox /bin/busybox --install -s /bin
USER 100
ENTRYPOINT ["curl"]

# It answers with its host name, on the port and as the user that nginx-unprivileged has.
FROM scratch AS web
COPY --from=curl /busybox/ /
USER 101
CMD ["sh", "-c", "printf %s $(hostname) | tee /tmp/api >/tmp/index.html; trap exit TERM; httpd -f -p 8080 -h /tmp & wait"]

FROM web AS pause
CMD ["sleep", "2147483647"]
