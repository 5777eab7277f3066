#!/bin/sh
# Makes .peers/ray: a virtual environment with Ray and this checkout, as on each node of a cluster. Safe to repeat.
set -eu
root="$(cd "$(dirname "$0")/../.." && pwd)"
uv="$root/.venv/bin/uv"
[ -x "$uv" ] || uv=uv
python="${PYTHON:-$root/.venv/bin/python}"
[ -x "$python" ] || python="${PYTHON:-python3}"
venv="$root/.peers/ray"

wanted="$(cksum < "$root/pyproject.toml")"
[ "$(cat "$venv/.ready" 2>/dev/null)" = "$wanted" ] && exit
"$uv" venv --quiet --allow-existing --python "$python" "$venv"
"$uv" pip install --quiet --python "$venv/bin/python" --editable "$root[ray]"
echo "$wanted" > "$venv/.ready"
