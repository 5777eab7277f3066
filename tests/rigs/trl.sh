#!/bin/sh
# Makes .peers/trl: TRL and this checkout, on top of .peers/torch. Safe to repeat.
# verl.sh gives another extra and packages.
set -eu
root="$(cd "$(dirname "$0")/../.." && pwd)"
[ $# -gt 0 ] || set -- trl trl==1.20.0
name="$1"
shift
venv="$root/.peers/$name"

wanted="$* $(cksum < "$root/pyproject.toml")"
[ "$(cat "$venv/.ready" 2>/dev/null)" = "$wanted" ] && exit
"$root/tests/rigs/torch.sh"
torch="$root/.peers/torch/bin/python"
"$torch" -m venv --without-pip "$venv"
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
"$torch" -c "$packages" > "$("$venv/bin/python" -c "$packages")/torch.pth"
# pip, since uv does not follow a .pth file. With the pin, a conflict fails rather than fetch gigabytes of CUDA.
pin="$("$torch" -c 'from importlib.metadata import version; print("torch==" + version("torch"))')"
"$venv/bin/python" -m pip install --quiet --no-compile "$pin" "$@" --editable "$root[$name]" \
    psutil pytest pytest-asyncio pytest-timeout
echo "$wanted" > "$venv/.ready"
