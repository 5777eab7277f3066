#!/bin/sh
# Makes .peers/engines: the Python sources of vLLM and SGLang, and only what their request models import. Safe to repeat.
set -eu
root="$(cd "$(dirname "$0")/../.." && pwd)"
uv="$root/.venv/bin/uv"
[ -x "$uv" ] || uv=uv
venv="$root/.peers/engines"
wanted="vllm==0.35.0 sglang==1.0.1"
[ "$(cat "$venv/.ready" 2>/dev/null)" = "$wanted" ] && exit
"$uv" venv --quiet --allow-existing --seed --python "${PYTHON:-python3}" "$venv"
"$uv" pip install --quiet --python "$venv/bin/python" msgspec numpy openai pydantic regex
# With their dependencies, the engines take gigabytes.
site="$("$venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')"
"$venv/bin/python" -m pip download --quiet --no-deps --only-binary :all: --dest "$venv/wheels" $wanted
"$venv/bin/python" - "$site" "$venv"/wheels/*.whl <<'END'
import sys, zipfile
for wheel in map(zipfile.ZipFile, sys.argv[2:]):
    wheel.extractall(sys.argv[1], [name for name in wheel.namelist() if name.endswith(".py")])
END
rm -r "$venv/wheels"
echo "$wanted" > "$venv/.ready"
