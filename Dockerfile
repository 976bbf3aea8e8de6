ARG GO_IMAGE=docker.io/library/golang:1.26-trixie
ARG BASE_IMAGE=docker.io/library/debian:trixie-slim
# renovate: datasource=go depName=tailscale.com
ARG TAILSCALE_VERSION=v1.102.5

# Go cross-compiles, so this stage runs natively for both amd64 and arm64.
FROM --platform=$BUILDPLATFORM ${GO_IMAGE} AS tailscale
ARG TAILSCALE_VERSION
ARG TARGETARCH
# The golang image sets GOTOOLCHAIN=local, but a newer Tailscale may need Go to fetch a newer toolchain.
# Without ts_package_container, a node under containerd turns auto-update on. ts_include_cli makes it the CLI too.
RUN version="${TAILSCALE_VERSION#v}" \
    && GOTOOLCHAIN=auto CGO_ENABLED=0 GOARCH="$TARGETARCH" go install -trimpath \
        -tags ts_kube,ts_package_container,ts_include_cli \
        -ldflags "-s -w -X tailscale.com/version.longStamp=$version -X tailscale.com/version.shortStamp=$version" \
        "tailscale.com/cmd/tailscaled@v$version" \
    && mkdir /out \
    && cp "$(find "$(go env GOPATH)/bin" -type f -name tailscaled)" /out/ \
    && cd "$(go env GOMODCACHE)/tailscale.com@v$version" \
    && cp LICENSE PATENTS /out/ \
    && cp licenses/tailscale.md /out/NOTICES.md

FROM ${BASE_IMAGE} AS debian
ENV PACKAGES="busybox ca-certificates iproute2 iptables iputils-ping netbase nftables python3"
# With a moment such as 20261201T000000Z, Debian's packages are those of that moment.
ARG DEBIAN_SNAPSHOT=""
ARG DEBIAN_SNAPSHOT_URL=http://snapshot.debian.org/archive
RUN if [ -n "$DEBIAN_SNAPSHOT" ]; then \
        rm -f /etc/apt/sources.list.d/* && printf 'deb [check-valid-until=no] %s %s main\n' \
            "$DEBIAN_SNAPSHOT_URL/debian/$DEBIAN_SNAPSHOT" trixie \
            "$DEBIAN_SNAPSHOT_URL/debian-security/$DEBIAN_SNAPSHOT" trixie-security >/etc/apt/sources.list; fi \
    && apt-get update --error-on=any \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $PACKAGES
# What a module holds stays in memory. So bytecode has no columns for tracebacks, and that of libraries no docstrings.
ENV COMPILE="python3 -X no_debug_ranges -m compileall -q -f --invalidation-mode unchecked-hash"
RUN printf '%s\n' 'import pathlib, sys' \
        'for path in list(pathlib.Path(sys.argv[1]).rglob("*.opt-2.pyc")): path.replace(str(path)[:-9] + "pyc")' >/use-opt-2.py

FROM debian AS compilers
RUN apt-get update --error-on=any \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends gcc musl-tools python3-dev python3-venv

FROM compilers AS libraries
WORKDIR /source
COPY pyproject.toml uv.lock ./
# uv only reads the lock, and is itself pinned by it. python-iptables comes as source, and is built with locked tools.
# aiohttp is only for kubernetes.aio, which is removed below, and nothing names a time zone.
# A wheel's hash is kept in the image, so it must not hold the time, nor the path of pip's temporary directory.
RUN python3 -m venv /tools \
    && python3 -c 'import tomllib; (uv,) = (p for p in tomllib.load(open("uv.lock", "rb"))["package"] if p["name"] == "uv"); print("uv==" + uv["version"], *("--hash=" + w["hash"] for w in uv["wheels"]))' >uv.txt \
    && /tools/bin/pip install --require-hashes -r uv.txt \
    && list="/tools/bin/uv export --quiet --frozen --no-emit-project --python /tools/bin/python" \
    && $list --only-group build >build.txt \
    && $list --no-default-groups --extra counters --prune aiohttp --prune aiohttp-retry --prune tzdata >runtime.txt \
    && /tools/bin/pip install --require-hashes -r build.txt \
    && SOURCE_DATE_EPOCH=315532800 CFLAGS="-O2 -g0" \
        /tools/bin/pip wheel --require-hashes --no-deps --no-build-isolation -r runtime.txt --wheel-dir /wheels \
    && python3 -m venv --without-pip /opt/containerboot \
    && /tools/bin/pip --python /opt/containerboot/bin/python install --no-index --no-deps --no-compile /wheels/*
# We send plain dicts through the REST client. The generated classes load lazily, so only their indexes must stay.
RUN cd /opt/containerboot/lib/python3*/site-packages/kubernetes \
    && rm -r aio \
    && find client/api client/models -type f ! -name __init__.py -delete \
    && find .. -name '*.so' -exec strip --strip-unneeded {} + \
    && /opt/containerboot/bin/python -B -c 'import kubernetes.client.rest' \
    && $COMPILE -o 2 /opt/containerboot/lib && python3 /use-opt-2.py /opt/containerboot/lib \
    && chmod -R a+rX /opt/containerboot

FROM libraries AS package
COPY containerboot /out/containerboot
ARG COMMIT=""
RUN packages="$(echo /opt/containerboot/lib/python3*/site-packages)" \
    && sed -i "s/^__commit__ = \"\"/__commit__ = \"$COMMIT\"/" /out/containerboot/__init__.py \
    && $COMPILE -s /out -p "$packages" /out \
    && mkdir -p "/out$packages" \
    && mv /out/containerboot "/out$packages/" \
    && ln -s "$packages/containerboot/features/kill_switch/close_first.sh" /out/opt/containerboot/ \
    && chmod -R a+rX /out

# musl makes a static program of 30 kB, where glibc's has 700.
FROM compilers AS native
COPY native /source
RUN install -D -m 644 -t /out/usr/share/doc/musl /usr/share/doc/musl/copyright \
    && mkdir -p /out/hold /out/usr/local/bin /out/var/lib/dpkg/status.d \
    && dpkg-query --status musl >/out/var/lib/dpkg/status.d/musl \
    && compile="musl-gcc -static -Os -s -Wall -Wextra -Werror" \
    && $compile -o /out/hold/containerboot-hold /source/hold.c \
    && $compile -o /out/usr/local/bin/containerboot /source/launch.c \
    && $compile -o /out/usr/local/bin/containerbootctl /source/control.c

# Debian's base alone is 80 MB, so /out gets only our packages and the owners of the libraries that they load.
FROM debian AS system
COPY --from=libraries /opt/containerboot /opt/containerboot
# Left out: documents, the locale (Python then takes UTF-8 by itself), Python's self-tests, and the only users of Berkeley DB and curses. pyroute2 needs SQLite.
RUN printf '%s\n' '^[^/]' '^/usr/share/(bash-completion|doc|info|lintian|locale|man|pixmaps)/' '/gconv/' '/libmvec' \
        '^/usr/lib/locale' \
        '/bin/(pdb|pydoc|pygettext)3' '/sbin/arpd$' '/python3[.0-9]*/(test|pydoc_data|dbm|curses)(/|$)' \
        '/lib-dynload/(_test|_ctypes_test|_dbm|_curses)' >/unwanted \
    && python="$(py3versions -d)" \
    && named="$PACKAGES base-files libc-bin python3-minimal $python-minimal lib$python-minimal lib$python-stdlib" \
    && loaded="$({ dpkg -L $named; find /opt/containerboot -name '*.so'; } | grep -Evf /unwanted | grep -E '/s?bin/|\.so' \
        | xargs ldd 2>/dev/null | awk '$3 ~ /^\/(usr\/)?lib/ { print $3 }' | xargs realpath | xargs dpkg -S | cut -d: -f1)" \
    && echo $named $loaded | xargs -n 1 | sort -u >/packages \
    && xargs dpkg -L </packages | grep -Evf /unwanted >/files \
    && find /etc/ssl/certs /etc/passwd /etc/group /etc/nsswitch.conf /var/run >>/files \
    && mkdir /out \
    && tar -c --no-recursion --ignore-failed-read -T /files | tar -x -C /out \
    && for package in $(cat /packages); do \
        install -D -m 644 -t /out/usr/share/doc/$package /usr/share/doc/$package/copyright || exit; done
# The records are what vulnerability scanners read.
RUN mkdir -p /out/var/lib/dpkg/info /out/usr/local/bin \
    && xargs dpkg-query --status </packages >/out/var/lib/dpkg/status \
    && for package in $(xargs dpkg-query --show -f '${binary:Package} ' </packages); do \
        cp /var/lib/dpkg/info/$package.list /var/lib/dpkg/info/$package.md5sums /out/var/lib/dpkg/info/ || exit; done \
    && for tool in iptables ip6tables; do for form in "" -save -restore; do \
        ln -s $tool-legacy$form /out/usr/sbin/$tool$form || exit; done; done \
    && for applet in $(busybox --list); do \
        [ -e /out/usr/bin/$applet ] || [ -e /out/usr/sbin/$applet ] || ln -s busybox /out/usr/bin/$applet || exit; done \
    && for name in tailscale tailscaled; do ln -s /opt/tailscale/tailscaled /out/usr/local/bin/$name || exit; done \
    && sed -i 's|/bin/bash$|/bin/sh|' /out/etc/passwd \
    && ldconfig -r /out && rm -f /out/var/cache/ldconfig/aux-cache \
    && chroot /out $COMPILE -o 2 "/usr/lib/$(py3versions -d)" && python3 /use-opt-2.py /out/usr/lib

FROM scratch
COPY --from=system /out/ /
COPY --from=tailscale /out/ /opt/tailscale/
COPY --from=libraries /opt/containerboot /opt/containerboot
COPY --from=native /out/ /
COPY --from=package /out/ /
COPY rootfs/ /
COPY run.sh /tailscale/run.sh
ARG TAILSCALE_VERSION
ARG VERSION=""
ARG COMMIT=""
LABEL org.opencontainers.image.title="containerboot" \
    org.opencontainers.image.description="Tailscale $TAILSCALE_VERSION with an entrypoint for proxy Pods and sidecars" \
    org.opencontainers.image.version="$VERSION" \
    org.opencontainers.image.revision="$COMMIT" \
    containerboot.tailscale.version="$TAILSCALE_VERSION"
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
# A container that was given another command has no entrypoint to ask, and passes.
HEALTHCHECK --interval=30s --timeout=10s --start-period=60s \
    CMD if ps -o args | grep -q '/bin/containerboot$'; then containerbootctl health; fi
ENTRYPOINT ["/usr/local/bin/containerboot"]
