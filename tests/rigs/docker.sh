#!/bin/sh
# Unpacks Debian's Docker engine under .peers/docker. Installing it would start a service, and clash with Docker's own client.
set -eu
folder="$(cd "$(dirname "$0")/../.." && pwd)/.peers/docker"
[ -e "$folder/.ready" ] && exit
mkdir -p "$folder"
cd "$folder"
apt-get download -qq docker.io containerd 2>/dev/null
for package in *.deb; do
    dpkg-deb --extract "$package" .
    rm "$package"
done
touch .ready
