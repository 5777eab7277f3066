"""Checks the secrets that an environment declares, and hands them to the redactor."""

import os
import re

import structlog

from ...protocol.errors import SetupError
from ...protocol.redaction import SHORTEST_IN_ERROR, SHORTEST_IN_SETTING, declare, declared
from ...protocol.wording import suggest

log = structlog.get_logger()

_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def require_secrets(env: str, names: object) -> None:
    """Raises SetupError, which quotes no entry that could be a secret's value."""
    if not isinstance(names, list | tuple | set | frozenset) or not all(
        isinstance(name, str) and _VARIABLE.fullmatch(name) for name in names
    ):
        raise SetupError(f'{env}.required_secrets must be a list of variables\' names, such as ["SEARCH_API_KEY"]')
    if any(name in os.environ.values() and name not in os.environ for name in names):
        raise SetupError(f"{env}.required_secrets holds a variable's value. Give the variable's name.")
    if missing := [name for name in names if not os.environ.get(name, "").strip()]:
        others = os.environ.keys() - set(names)
        raise SetupError(
            f"{env} needs the secret {' and the secret '.join(missing)}. Set each as an environment variable, not "
            f"empty, on every machine that runs its workers.{suggest(missing[0], others, 0.85)}"
        )
    for name in names:
        value = os.environ[name]
        if len(value.strip()) < SHORTEST_IN_SETTING and declared().get(name) != value:
            effect = "it is not redacted" if len(value.strip()) < SHORTEST_IN_ERROR else "ordinary text may be redacted"
            log.warning(f"the secret {name} is so short that {effect}", env=env)
        declare(name, value)
