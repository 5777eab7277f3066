#!/bin/sh
# Makes .peers/agent: mini-swe-agent, apart from the project's own environment. Safe to repeat.
set -eu
root="$(cd "$(dirname "$0")/../.." && pwd)"
venv="$root/.peers/agent"
version=2.4.6
[ -e "$venv/.ready-$version" ] && exit 0
[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv --without-pip "$venv"
if uv="$(PATH="$root/.venv/bin:$PATH" command -v uv)"; then
    "$uv" pip install --quiet --python "$venv/bin/python" "mini-swe-agent==$version"
else
    "$venv/bin/python" -m ensurepip >/dev/null
    "$venv/bin/python" -m pip install --quiet "mini-swe-agent==$version"
fi
# A sandbox sees the folder read-only, so without bytecode each agent would compile these again.
"$venv/bin/python" -m compileall -qq -j0 -x /proxy/ "$venv"/lib/*/site-packages/litellm "$venv"/lib/*/site-packages/openai || true
touch "$venv/.ready-$version"
