#!/bin/bash
# guard.sh SCRATCH CGROUP...: PID 1 of an engine's namespaces. It puts every guard in place, says "ready", and lasts
# until its input closes. Any failure ends it before an engine starts. docs/contributing/lab.md gives the reason for each guard.
set -euo pipefail
scratch=$1
shift
[[ $$ == 1 ]]

read_only() {
    mount --bind -o ro "$1" "$2"
    [[ $(findmnt -no VFS-OPTIONS "$2" | tail -n 1) == ro,* ]]
}

mount -t tmpfs -o mode=755 none /run
mkdir /run/{sys,answers,bin}

# In the new /sys, each of our cgroups is the root of its hierarchy, so no other cgroup has a path.
mount -t sysfs none /run/sys
mount -t tmpfs -o mode=755 none /run/sys/fs/cgroup
find /sys/fs/cgroup -maxdepth 1 -type l -exec cp -P {} /run/sys/fs/cgroup \;
for cgroup in "$@"; do
    hierarchy=${cgroup#/sys/fs/cgroup/}
    hierarchy=/run/sys/fs/cgroup/${hierarchy%%/*}
    mkdir "$hierarchy"
    mount --bind "$cgroup" "$hierarchy"
done
umount --lazy /sys
mount --move /run/sys /sys

for directory in /proc/sys/{kernel,vm,fs} /sys/{module,kernel}; do
    read_only "$directory" "$directory"
done
# The kubelet sets these for the whole machine unless they already read so.
for answer in $KUBELET_SYSCTLS; do
    name=${answer%=*}
    echo "${answer#*=}" >"/run/answers/$name"
    read_only "/run/answers/$name" "/proc/sys/${name//.//}"
done

cp -a /etc "$scratch/etc"
rm -rf "$scratch"/etc/{hosts,resolv.conf,docker}
for directory in etc var/lib var/log; do
    mkdir -p "$scratch/$directory"
    mount --bind "$scratch/$directory" "/$directory"
done
mount --make-rshared / # The engines need it. unshare has already cut the ties to the machine's mounts.
hostname node
echo '127.0.0.1 localhost node' >/etc/hosts
echo "nameserver $NAME_SERVER" >/etc/resolv.conf
cp "$(dirname "$0")/runc" /run/bin/runc
echo ready
cat >/dev/null
