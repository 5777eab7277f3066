#!/bin/sh
# Makes .peers/llama: llama.cpp's server from conda-forge, and smol.gguf from SmolLM2-135M-Instruct. Safe to repeat.
set -eu
rigs="$(cd "$(dirname "$0")" && pwd)"
peers="$rigs/../../.peers"
[ -x "$peers/llama/bin/llama-server" ] || micromamba create -q -y -p "$peers/llama" -c conda-forge 'llama.cpp=*=cpu*'
[ -e "$peers/llama/smol.gguf" ] && exit 0
"$rigs/torch.sh"
"$peers/torch/bin/python" "$rigs/to_gguf.py" HuggingFaceTB/SmolLM2-135M-Instruct "$peers/llama/smol.part"
mv "$peers/llama/smol.part" "$peers/llama/smol.gguf"
