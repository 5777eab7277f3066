#!/bin/bash
# Builds a Debian root file system in .peers/rootfs, once, and prints its path. Needs root and debootstrap.
# The podman, systemd and Dockerfile tests share it, so that none of them needs an image registry.
set -euo pipefail

peers=$(cd "$(dirname "$0")/../.." && pwd)/.peers
rootfs=$peers/rootfs
packages=systemd,dbus,python3,python3-venv,bash,bubblewrap

mkdir -p "$peers"
exec 9>"$rootfs.lock"
flock 9

if [[ ! -d $rootfs || $(cat "$rootfs.done" 2>/dev/null) != "$packages" ]]; then
    suite=$(. /etc/os-release && echo "$VERSION_CODENAME")
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' \
        "Release: $suite" 'Component: main' 'Identifier: Packages' | sed -n 1p)
    if [[ -z $mirror ]]; then
        echo "apt has no source for $suite/main, so there is no mirror to build from." >&2
        exit 1
    fi
    rm -rf --one-file-system "$rootfs" "$rootfs.done"
    # In a mount namespace, an interrupted run cannot leave /proc mounted inside the folder.
    unshare --mount debootstrap --variant=minbase --include="$packages" "$suite" "$rootfs" "$mirror" >&2
    rm -rf "$rootfs"/var/cache/apt/archives/*.deb "$rootfs"/var/lib/apt/lists/* "$rootfs"/usr/share/{doc,locale}/*
    echo "$packages" >"$rootfs.done"
fi
echo "$rootfs"
