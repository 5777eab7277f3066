#!/bin/sh
# Makes .peers/harbor: Harbor itself, for the benchmark, with the Docker engine and compose that it drives. Safe to repeat.
set -eu
root="$(cd "$(dirname "$0")/../.." && pwd)"
uv="$root/.venv/bin/uv"
[ -x "$uv" ] || uv=uv
folder="$root/.peers/harbor"
version=0.26.0
"$root/tests/rigs/docker.sh"
"$root/tests/rigs/compose.sh" >/dev/null
[ -e "$folder/.ready-$version" ] && exit 0
[ -x "$folder/bin/python" ] || micromamba create --yes --quiet --prefix "$folder" --channel conda-forge python=3.12
"$uv" pip install --quiet --python "$folder/bin/python" "harbor==$version"
touch "$folder/.ready-$version"
