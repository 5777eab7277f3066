"""Reads a task's compose file. A sandbox is one container, so only settings of the service `main` can apply."""

from pathlib import Path
from typing import Any

from ....protocol.errors import SetupError, missing_extra
from .files import BadTask, read_text
from .schema import MAIN

NAMES = ("docker-compose.yaml", "docker-compose.yml")

# A build gets these from the operator's `setup_env`.
_PROXIES = {"http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy"}


def find_compose(folder: Path) -> Path | None:
    return next((folder / name for name in NAMES if (folder / name).is_file()), None)


def read_main_service(folder: Path) -> dict[str, Any]:
    """Its `image`, `working_dir` and `environment`, as far as given. Raises SetupError if the file asks for more."""
    if not (path := find_compose(folder)):
        return {}
    try:
        import yaml
    except ImportError:
        raise missing_extra(path.name, "harbor") from None
    try:
        services = dict((yaml.safe_load(read_text(path)) or {}).get("services") or {})
        main = dict(services.pop(MAIN, None) or {})
        build = main.pop("build", {})
        build = {"context": build} if isinstance(build, str) else dict(build)
        arguments = [name for name in _variables(build.pop("args", {})) if name.lower() not in _PROXIES]
        main["environment"] = _variables(main.get("environment") or {})
    except (yaml.YAMLError, AttributeError, TypeError, ValueError) as error:
        raise BadTask(f"{path.name} is not a compose file: {error}") from None
    if services:
        raise SetupError(f"{path.name} has sidecars ({', '.join(map(str, services))}), which no runtime starts")
    usual = [("context", "."), ("context", "${CONTEXT_DIR}"), ("dockerfile", "Dockerfile")]
    others = [str(key) for key in main if key not in ("image", "working_dir", "environment")]
    others += [f"build.{key}" for key, value in build.items() if (key, value) not in usual]
    if others := others + [f"build.args.{name}" for name in arguments]:
        raise SetupError(f"{path.name} sets {', '.join(others)} for {MAIN}, which a sandbox cannot take")
    return main


def _variables(given: Any) -> dict[str, str]:
    """Compose takes a mapping, or a list of NAME=VALUE. A name without a value means the host's."""
    if isinstance(given, list):
        given = {name: value if equals else None for name, equals, value in (each.partition("=") for each in given)}
    texts = {name: str(value).lower() if isinstance(value, bool) else value for name, value in given.items()}
    return {str(name): f"${{{name}:-}}" if value is None else str(value) for name, value in texts.items()}
