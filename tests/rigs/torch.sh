#!/bin/sh
# Makes .peers/torch: PyTorch, transformers and gguf, apart from the project's own environment. Safe to repeat.
set -eu
venv="$(cd "$(dirname "$0")/../.." && pwd)/.peers/torch"
[ -e "$venv/.ready" ] && exit 0
"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/python" -m pip install --quiet --no-compile torch==2.13.0 transformers gguf numpy jinja2
touch "$venv/.ready"
