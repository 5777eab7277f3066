"""What a daemon asks of workers that join it, and how that combines with their own settings."""

import json
from collections.abc import Callable

import structlog

from ...envs.load.settings import BUDGET_NAMES
from ...inference.endpoint import lies_under, parse_url
from ..config import Config

log = structlog.get_logger()

# A budget of the machine's own would make a reward depend on where its rollout ran.
_DICTATED = {*BUDGET_NAMES, "reward_timeout", "dialect", "stall_timeout"}


def terms_of(config: Config, env: str) -> str:
    """The settings that a joining machine must take, as JSON. They name variables, but hold no secret."""
    terms = config.model_dump(mode="json", include={"model", "sandbox", "secrets"})
    return json.dumps(terms | {"env": config.envs[env].model_dump(mode="json", include=_DICTATED)})


def under_terms(own: Config, env: str, text: str) -> Config:
    """A machine may choose its own sandboxes and retries, and allow fewer URLs and tokenizers than the daemon."""
    terms = json.loads(text)
    mine = own.envs[env]
    given = mine.model_dump(include=_DICTATED, exclude_unset=True)
    if ignored := [name for name, value in given.items() if value != terms["env"][name]]:
        log.warning("the daemon's settings replace this machine's", ignored=ignored)
    model = terms["model"] | own.model.model_dump(exclude_unset=True)
    model["allowed_urls"] = _in_both(own.model.allowed_urls, terms["model"]["allowed_urls"], _url_within)
    model["allowed_tokenizers"] = _in_both(
        own.model.allowed_tokenizers, terms["model"]["allowed_tokenizers"], str.__eq__
    )
    return own.model_copy(
        update={
            "envs": {env: mine.model_copy(update=terms["env"])},
            "model": own.model.model_validate(model),
            "sandbox": own.sandbox.model_validate(terms["sandbox"] | own.sandbox.model_dump(exclude_unset=True)),
            "secrets": terms["secrets"],
        }
    )


def difference(env: str, theirs: dict[str, str], pools: dict[str, str]) -> str | None:
    """How a worker's fingerprints differ from the pool's, if they do."""
    if parts := [part for part in pools | theirs if theirs.get(part) != pools.get(part)]:
        return f"its {env} differs from the pool's in {' and '.join(parts)}"
    return None


def _in_both(ours: list[str] | None, theirs: list[str] | None, within: Callable[[str, str], bool]) -> list[str] | None:
    """None allows anything."""
    if ours is None or theirs is None:
        return theirs if ours is None else ours
    return [a for one, other in ((ours, theirs), (theirs, ours)) for a in one if any(within(a, b) for b in other)]


def _url_within(url: str, base: str) -> bool:
    return lies_under(parse_url(url), parse_url(base))
