#!/bin/sh
# Makes .peers/router: sglang-router, apart from the project's own environment. Safe to repeat.
set -eu
root="$(cd "$(dirname "$0")/../.." && pwd)"
uv="$root/.venv/bin/uv"
[ -x "$uv" ] || uv=uv
venv="$root/.peers/router"
version=0.3.2
[ -e "$venv/.ready-$version" ] && exit 0
"$uv" venv --quiet --allow-existing --python "${PYTHON:-python3}" "$venv"
"$uv" pip install --quiet --python "$venv/bin/python" "sglang-router==$version"
touch "$venv/.ready-$version"
