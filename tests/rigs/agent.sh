#!/bin/sh
# Makes .peers/agent: mini-swe-agent, apart from the project's own environment. Safe to repeat.
set -eu
root="$(cd "$(dirname "$0")/../.." && pwd)"
venv="$root/.peers/agent"
version=2.4.6
[ -e "$venv/.ready-$version" ] && exit 0
[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv --without-pip "$venv"
# A sandbox sees the folder read-only, so without bytecode each agent would compile litellm again.
if uv="$(PATH="$root/.venv/bin:$PATH" command -v uv)"; then
    "$uv" pip install --quiet --compile-bytecode --python "$venv/bin/python" "mini-swe-agent==$version"
else
    "$venv/bin/python" -m ensurepip >/dev/null
    "$venv/bin/python" -m pip install --quiet "mini-swe-agent==$version"
fi
touch "$venv/.ready-$version"
