# This image, with Debian's packages of your choice added. It has no package manager of its own.
#   docker build --file with-a-package.Dockerfile --build-arg PACKAGES="curl jq" .
ARG IMAGE=registry.example.com/containerboot:0.2.0
ARG BASE_IMAGE=docker.io/library/debian:trixie-slim
FROM ${IMAGE} AS containerboot

FROM ${BASE_IMAGE} AS packages
ARG PACKAGES=jq
COPY --from=containerboot /var/lib/dpkg/status /has
# Debian's base has libraries that the image lacks, so those that the new programs load are taken too.
RUN apt-get update --error-on=any \
    && dpkg-query --show -f '${Package}\n' >/before \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $PACKAGES \
    && added="$PACKAGES $(dpkg-query --show -f '${Package}\n' | grep -vxFf /before || true)" \
    && loaded="$(dpkg -L $added | grep -E '/s?bin/|\.so' | xargs ldd 2>/dev/null \
        | awk '$3 ~ /^\// { print $3 }' | xargs -r realpath | xargs -r dpkg -S | cut -d: -f1)" \
    && sed -n 's/^Package: //p' /has >/present \
    && echo $added $loaded | xargs -n 1 | sort -u | grep -vxFf /present >/wanted \
    && mkdir -p /out/var/lib/dpkg/status.d \
    && xargs dpkg-query --status </wanted >/out/var/lib/dpkg/status.d/added \
    && xargs dpkg -L </wanted | grep '^/.' | tar -c --no-recursion --ignore-failed-read -T - | tar -x -C /out

FROM containerboot
# A program of busybox's is a link, which COPY would write through.
RUN --mount=from=packages,source=/out,target=/mnt tar -c -C /mnt . | tar -x -C /
