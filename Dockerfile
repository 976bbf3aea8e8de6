ARG GO_IMAGE=golang:1.26-bookworm
ARG BASE_IMAGE=debian:bookworm-slim

# Go cross-compiles, so this stage runs natively for both amd64 and arm64.
FROM --platform=$BUILDPLATFORM ${GO_IMAGE} AS tailscale
ARG TAILSCALE_VERSION=v1.102.5
ARG TARGETARCH
# The golang image sets GOTOOLCHAIN=local, but a newer Tailscale may need Go to fetch a newer toolchain.
# The tags are those of Tailscale's image. Without the second, a node under containerd turns auto-update on.
RUN version="${TAILSCALE_VERSION#v}" \
    && GOTOOLCHAIN=auto CGO_ENABLED=0 GOARCH="$TARGETARCH" go install -trimpath \
        -tags ts_kube,ts_package_container \
        -ldflags "-s -w -X tailscale.com/version.longStamp=$version -X tailscale.com/version.shortStamp=$version" \
        "tailscale.com/cmd/tailscaled@v$version" "tailscale.com/cmd/tailscale@v$version" \
    && mkdir /out \
    && find "$(go env GOPATH)/bin" -type f -name 'tailscale*' -exec cp {} /out/ \;

FROM ${BASE_IMAGE} AS runtime
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates iproute2 iptables iputils-ping nftables procps python3 wget \
    && update-alternatives --set iptables /usr/sbin/iptables-legacy \
    && update-alternatives --set ip6tables /usr/sbin/ip6tables-legacy \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*

FROM runtime AS python
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends gcc python3-dev python3-venv
COPY requirements /requirements
# python-iptables comes as source. It is built with locked tools, which stay out of the result.
RUN python3 -m venv /tools \
    && /tools/bin/pip install --require-hashes -r /requirements/build.txt \
    && /tools/bin/pip wheel --require-hashes --no-build-isolation -r /requirements/runtime.txt --wheel-dir /wheels \
    && python3 -m venv --without-pip /opt/containerboot \
    && /tools/bin/pip --python /opt/containerboot/bin/python install --no-index --no-deps --no-compile /wheels/*
COPY containerboot /source/containerboot
# kubernetes.aio is a second, asynchronous copy of that client, which nothing imports.
RUN packages="$(echo /opt/containerboot/lib/python3*/site-packages)" \
    && cp -r /source/containerboot "$packages" \
    && rm -r "$packages/kubernetes/aio" \
    && python3 -m compileall -q -j 0 --invalidation-mode unchecked-hash "$packages" \
    && chmod -R a+rX /opt/containerboot

FROM runtime
COPY --from=tailscale /out/ /usr/local/bin/
COPY --from=python /opt/containerboot /opt/containerboot
COPY rootfs/ /
COPY run.sh /tailscale/run.sh
ENTRYPOINT ["/usr/local/bin/containerboot"]
