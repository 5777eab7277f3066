#!/bin/sh
# Makes .peers/release: a virtual environment with rolloutd[tokens] 0.1.0, from this repository's history. Safe to repeat.
set -eu
root="$(cd "$(dirname "$0")/../.." && pwd)"
uv="$root/.venv/bin/uv"
[ -x "$uv" ] || uv=uv
python="${PYTHON:-$root/.venv/bin/python}"
[ -x "$python" ] || python="${PYTHON:-python3}"
venv="$root/.peers/release"
commit=37ba15052d7d555c08a6564c7f90fb3d02e438d3

[ "$(cat "$venv/.ready" 2>/dev/null)" = "$commit" ] && [ -x "$venv/bin/transformers" ] && exit
source="$(mktemp -d)"
trap 'rm -rf "$source"' EXIT
git -C "$root" archive --output "$source/release.tar" "$commit" || {
    echo "cannot read the release's commit $commit. In a shallow clone, run: git fetch --unshallow" >&2
    exit 1
}
tar -xf "$source/release.tar" -C "$source"
"$uv" venv --quiet --allow-existing --python "$python" "$venv"
"$uv" pip install --quiet --python "$venv/bin/python" --constraint "$source/constraints.txt" "${source}[tokens]"
echo "$commit" > "$venv/.ready"
