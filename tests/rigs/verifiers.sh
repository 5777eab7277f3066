#!/bin/sh
# Makes .peers/verifiers-0.2.0, -0.3.1, -0.4.0 and so on: one virtual environment for each release, without rolloutd.
# With the argument `all`, also the older ones that only slow tests use.
# Safe to repeat. Compiling all their bytecode would take minutes, so that is left to the first import.
set -eu
root="$(cd "$(dirname "$0")/../.." && pwd)"
uv="$root/.venv/bin/uv"
[ -x "$uv" ] || uv=uv
python="${PYTHON:-$root/.venv/bin/python}"
[ -x "$python" ] || python="${PYTHON:-python3}"

peer() {
    venv="$root/.peers/verifiers-$1"
    shift
    [ "$(cat "$venv/.ready" 2>/dev/null)" = "$*" ] && return
    "$uv" venv --quiet --allow-existing --python "$python" "$venv"
    "$uv" pip install --quiet --python "$venv/bin/python" "$@"
    echo "$*" > "$venv/.ready"
}

peer 0.4.0 verifiers==0.4.0
peer 0.2.0 verifiers==0.2.0 renderers==0.1.8  # Its `train` client fails with later renderers.
peer 0.3.1 verifiers==0.3.1 transformers  # Its `train` client needs them, and it does not say so.
peer 0.4.1.dev86 verifiers==0.4.1.dev86
if [ "${1:-}" = all ]; then
    for release in 0.1.7 0.1.12 0.3.0; do
        peer "$release" "verifiers==$release"
    done
fi

# verifiers' `null` harness installs these with uv at its first rollout, and the tests run it off the network.
wheels="$root/.peers/verifiers-wheels"
if [ ! -e "$wheels/.ready" ]; then
    "$python" -m pip download --quiet --dest "$wheels" openai mcp==2.0.0 httpx httpx2 tenacity certifi
    touch "$wheels/.ready"
fi
