#!/bin/sh
# Installs coding agents from npm, each in .peers/NAME. Safe to repeat. With no arguments, all three.
set -eu
root="$(cd "$(dirname "$0")/../.." && pwd)"
[ $# -gt 0 ] || set -- claude-code codex opencode
for name; do
    case "$name" in
        claude-code) package=@anthropic-ai/claude-code version=2.1.358 ;;
        codex) package=@openai/codex version=0.177.3 ;;
        opencode) package=opencode-ai version=1.19.5 ;;
        *) echo "unknown agent $name: choose claude-code, codex or opencode" >&2; exit 2 ;;
    esac
    folder="$root/.peers/$name"
    [ -e "$folder/.ready-$version" ] && continue
    mkdir -p "$folder"
    # No script of the package runs, so nothing of it runs outside a sandbox.
    npm install --silent --ignore-scripts --no-audit --no-fund --prefix "$folder" "$package@$version"
    touch "$folder/.ready-$version"
done
