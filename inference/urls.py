"""Model URLs, and whether the operator allows one."""

import re
from urllib.parse import unquote

from yarl import URL

# Servers disagree on what these mean in a path, so a prefix check could pass for a path that ends up elsewhere.
_AMBIGUOUS = re.compile(r"[\\;%\x00-\x20]|(^|/)\.\.?(/|$)")


def parse_url(text: str) -> URL:
    """Parse as aiohttp does, so that what is checked is what is called. Errors never quote a URL: it may hold a key."""
    example = "such as http://127.0.0.1:8000/v1"
    try:
        url = URL(text.strip())
        usable = url.scheme in ("http", "https") and url.host and url.port
    except ValueError:
        usable, url = False, URL()
    if not usable or "*" in (url.host or ""):
        raise ValueError(f"a model URL needs http:// or https://, one host and a valid port, {example}")
    if "@" in url.raw_authority:
        raise ValueError("a model URL cannot hold a user or a password. Give them as api_key or in headers")
    if _AMBIGUOUS.search(unquote(url.raw_path)):
        raise ValueError(f"a model URL needs a plain path, without dots, spaces, backslashes or semicolons, {example}")
    return url


def lies_under(url: URL, allowed: URL) -> bool:
    same_origin = (url.scheme, url.raw_host, url.port) == (allowed.scheme, allowed.raw_host, allowed.port)
    return same_origin and f"{url.raw_path}/".startswith(allowed.raw_path.rstrip("/") + "/")
