#!/bin/sh
# Unpacks Debian's image registry under .peers/registry. Installing it would start a service.
set -eu
folder="$(cd "$(dirname "$0")/../.." && pwd)/.peers/registry"
[ -e "$folder/.ready" ] && exit
mkdir -p "$folder"
cd "$folder"
apt-get download -qq docker-registry 2>/dev/null
dpkg-deb --extract docker-registry_*.deb .
rm docker-registry_*.deb
touch .ready
