#!/bin/sh
# Installs conda-forge's docker-compose in .peers/compose, once, and prints the program's path. Needs micromamba.
set -eu
prefix="$(cd "$(dirname "$0")/../.." && pwd)/.peers/compose"
[ -x "$prefix/bin/docker-compose" ] || micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge docker-compose >&2
echo "$prefix/bin/docker-compose"
