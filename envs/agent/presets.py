"""How to start each of the well-known coding agents, unattended and with the proxy as its model."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...protocol.codec import to_json

_DAY = 86_400  # Seconds.


@dataclass(frozen=True, slots=True)
class AgentPreset:
    """A coding agent for `r.run_agent`: "claude-code", "codex", "opencode" or "mini-swe-agent".

    `folder` is where it is installed: an npm prefix, a virtual environment, or the folder that holds the program.
    `args` are added to its command line.
    """

    name: str
    folder: str | Path
    args: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.name not in _RECIPES:
            raise ValueError(f"there is no agent preset {self.name!r}. Choose one of: {', '.join(_RECIPES)}")
        if not os.fspath(self.folder):
            raise ValueError(f"give the folder where {self.name} is installed")
        if isinstance(self.args, str):
            raise ValueError(f"`args` is a list of words, such as {self.args.split()!r}")
        # A virtual environment's scripts name its real path, so that is the path to mount.
        object.__setattr__(self, "folder", Path(self.folder).expanduser().resolve())
        object.__setattr__(self, "args", tuple(map(str, self.args)))


@dataclass(frozen=True, slots=True)
class ProxyAccess:
    """How an agent reaches the proxy. No recipe exports `key`, so the commands that the agent runs do not have it."""

    url: str
    key: str
    offers_tools: bool


@dataclass(frozen=True, slots=True)
class Launch:
    script: str  # For sh, with $program, $folder, $state (a folder for the agent's files), $config and the args set.
    variables: dict[str, str]
    config: str = ""


@dataclass(frozen=True, slots=True)
class _Recipe:
    paths: tuple[str, ...]  # Patterns for the program, below the folder. The first match is run.
    install: str
    launch: Callable[[ProxyAccess], Launch]
    takes_tools: bool = True


# The state folder's name is fixed because agents put it in their prompts, which a rerun must repeat.
_FIND = """
folder=$1 state="${{TMPDIR:-/tmp}}/{name}" config=$2; shift 2
for program in {patterns}; do [ -f "$program" ] && [ -x "$program" ] && break; program=; done
[ -n "$program" ] || {{ echo "$folder has no {name} in this sandbox. Install it with: {install}" >&2; exit 127; }}
mkdir -p "$state" || exit
"""


def command(preset: AgentPreset, access: ProxyAccess) -> tuple[list[str], dict[str, str]]:
    """The command line and the variables that run a preset. The program is looked for in the sandbox."""
    recipe = _RECIPES[preset.name]
    if access.offers_tools and not recipe.takes_tools:
        raise ValueError(f"{preset.name} has no MCP client, so it cannot be given `tools`")
    launch = recipe.launch(access)
    patterns = " ".join(f'"$folder"/{path}' for path in recipe.paths)
    script = _FIND.format(name=preset.name, patterns=patterns, install=recipe.install) + launch.script
    return ["sh", "-c", script, preset.name, str(preset.folder), launch.config, *preset.args], launch.variables


def _npm(package: str, binary: str, name: str) -> tuple[str, ...]:
    """The platform's own binary comes first, as the package's launcher needs Node or an install script."""
    roots = ("node_modules", "lib/node_modules", f"lib/node_modules/{package}/node_modules")
    return (*(f"{root}/{binary}" for root in roots), f"bin/{name}", name)


def _json(value: object) -> str:
    return to_json(value).decode()


def _claude_code(access: ProxyAccess) -> Launch:
    server = {"type": "http", "url": f"{access.url}/mcp", "headers": {"Authorization": f"Bearer {access.key}"}}
    mcp = f"--mcp-config='{_json({'mcpServers': {'env': server | {'alwaysLoad': True}}})}'" * access.offers_tools
    script = f"""
export CLAUDE_CONFIG_DIR="${{CLAUDE_CONFIG_DIR:-$state}}"
exec "$program" --print --dangerously-skip-permissions --settings "$config" {mcp} "$@"
"""
    variables = {
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "IS_SANDBOX": "1",  # Without it, root may not skip the permission prompts.
        # Keepalives do not hold off its own time limits, so it would drop a long turn and ask again.
        "CLAUDE_ENABLE_STREAM_WATCHDOG": "0",
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(_DAY * 1000),
        "API_TIMEOUT_MS": str(_DAY * 1000),
    }
    return Launch(script, variables, _json({"apiKeyHelper": f"echo {access.key}"}))


def _codex(access: ProxyAccess) -> Launch:
    provider = (
        f"name='rolloutd',base_url='{access.url}/v1',wire_api='responses',experimental_bearer_token='{access.key}'"
    )
    server = f"url='{access.url}/mcp',required=true,bearer_token_env_var='OPENAI_API_KEY'"
    mcp = f'-c "mcp_servers.env={{{server}}}"' * access.offers_tools
    script = f"""
export CODEX_HOME="${{CODEX_HOME:-$state}}"
exec "$program" exec --skip-git-repo-check --dangerously-bypass-approvals-and-sandbox -c analytics.enabled=false \
    -c model_provider=rolloutd -c "$config" {mcp} "$@"
"""
    return Launch(script, {}, f"model_providers.rolloutd={{{provider}}}")


def _opencode(access: ProxyAccess) -> Launch:
    options = {"baseURL": f"{access.url}/v1", "apiKey": access.key}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"policy": {}}}
    config = {"model": "rolloutd/policy", "provider": {"rolloutd": provider}, "enabled_providers": ["rolloutd"]}
    if access.offers_tools:
        headers = {"Authorization": f"Bearer {access.key}"}
        config["mcp"] = {"env": {"type": "remote", "url": f"{access.url}/mcp", "headers": headers, "oauth": False}}
    # It would download ripgrep for two of its tools, and a package for plugins unless a lock file lists that package.
    script = """
command -v rg >/dev/null || export OPENCODE_PERMISSION=${OPENCODE_PERMISSION:-'{"grep": "deny", "glob": "deny"}'}
own="${XDG_CONFIG_HOME:-$HOME/.config}/opencode"
[ -d "$own/node_modules" ] || { mkdir -p "$own/node_modules" &&
    echo '{"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}' >"$own/package-lock.json"; }
export OPENCODE_CONFIG="$ROLLOUTD_PROMPT_FILE.json"
printf %s "$config" >"$OPENCODE_CONFIG" && exec "$program" run --pure --auto --title task "$@"
"""
    switches = ("MODELS_FETCH", "AUTOUPDATE", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
    return Launch(script, {f"OPENCODE_DISABLE_{switch}": "1" for switch in switches}, _json(config))


def _mini_swe_agent(access: ProxyAccess) -> Launch:
    # A file holds a longer task than --task can. The model's name only picks the API that litellm speaks.
    script = """
export MSWEA_GLOBAL_CONFIG_DIR="${MSWEA_GLOBAL_CONFIG_DIR:-$state}"
"$folder/bin/python" -I -c '
import sys, yaml
model = {"model_name": "openai/policy", "model_kwargs": {"api_key": sys.argv[1]}}
yaml.safe_dump({"run": {"task": sys.stdin.buffer.read().decode(errors="replace")}, "model": model}, sys.stdout)
' "$config" >"$ROLLOUTD_PROMPT_FILE.yaml" &&
exec "$program" -c mini.yaml -c "$ROLLOUTD_PROMPT_FILE.yaml" --agent-class default "$@"
"""
    variables = {
        "MSWEA_CONFIGURED": "1",  # Skips the questions at first start.
        "MSWEA_COST_TRACKING": "ignore_errors",  # The trainer's model has no price.
        "LITELLM_LOCAL_MODEL_COST_MAP": "true",  # litellm would download these two lists.
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "true",
    }
    return Launch(script, variables, access.key)


_RECIPES = {
    "claude-code": _Recipe(
        _npm("@anthropic-ai/claude-code", "@anthropic-ai/claude-code-linux-*/claude", "claude"),
        "npm install --prefix $folder @anthropic-ai/claude-code",
        _claude_code,
    ),
    "codex": _Recipe(
        _npm("@openai/codex", "@openai/codex-linux-*/vendor/*/bin/codex", "codex"),
        "npm install --prefix $folder @openai/codex",
        _codex,
    ),
    "opencode": _Recipe(
        _npm("opencode-ai", "opencode-linux-*64/bin/opencode", "opencode"),
        "npm install --prefix $folder opencode-ai",
        _opencode,
    ),
    "mini-swe-agent": _Recipe(
        ("bin/mini",),
        "python3 -m venv $folder && $folder/bin/pip install mini-swe-agent",
        _mini_swe_agent,
        takes_tools=False,
    ),
}
