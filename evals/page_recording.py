"""The page for a recording: as one file, or from a server that follows the folder as it grows."""

import asyncio
import base64
import random
import secrets
import zlib
from collections import Counter
from collections.abc import Callable
from contextlib import aclosing
from pathlib import Path
from typing import Any

from aiohttp import web

from ..protocol.codec import to_json
from ..protocol.errors import SetupError
from ..system.files import replacing
from ..system.http import LoopbackServer
from .page_parts import data_element, page_frame
from .recorded import ListedGroup, RecordingIndex

CONVERSATION_BYTES = 100_000_000  # Compressed. What a browser opens in a few seconds.
_ASSETS = "page.html", ["page.css"], ["page.js", "page_plots.js", "page_recording.js"]


def write_recording_page(index: RecordingIndex, path: Path) -> int:
    """Every group is listed and plotted. Returns how many had no room for their conversations."""
    start, end = page_frame(*_ASSETS)
    room, stored = CONVERSATION_BYTES, 0
    with replacing(path) as page:
        page.write(start)
        for group in _in_order_of_need(list(index.groups.values())):
            if room <= 0:
                break
            if traces := index.traces(group.part):
                data = base64.b64encode(zlib.compress(to_json(traces), 3))
                page.write(data_element(f"g{group.part}", b'"%b"' % data))
                room, stored = room - len(data), stored + 1
        page.write(data_element("run", to_json(_listing(index, 0))) + end)
    return len(index.groups) - stored


async def serve_recording_page(index: RecordingIndex, port: int, on_listening: Callable[[str], None]) -> None:
    """Runs until it is cancelled."""
    start, end = page_frame(*_ASSETS, served=True)
    secret = secrets.token_urlsafe(
        16
    )  # Other users of this machine, and other pages in the browser, can reach the port.

    async def answer(request: web.Request) -> web.Response:
        given, *route = request.path.strip("/").split("/")
        if not secrets.compare_digest(given.encode(errors="replace"), secret.encode()):
            return web.Response(status=404, text="Open the whole address that `rolloutd view` printed.")
        match route:
            case []:
                page = start + data_element("run", to_json({"address": f"/{secret}"})) + end
                return web.Response(body=page, content_type="text/html")
            case ["groups", part] if part.isdecimal():
                try:
                    index.update()
                except (SetupError, OSError) as error:
                    return web.Response(status=503, text=str(error))
                return web.Response(body=to_json(_listing(index, int(part))), content_type="application/json")
            case ["traces", part] if part.isdecimal():
                return web.Response(body=to_json(index.traces(int(part))), content_type="application/json")
        return web.Response(status=404)

    async with aclosing(LoopbackServer(answer, port=port)) as server:
        try:
            url = await server.url()
        except OSError as error:
            raise SetupError(f"cannot listen on port {port}: {error.strerror}. Give --port another.") from None
        on_listening(f"{url}/{secret}/")
        await asyncio.Future()


def _listing(index: RecordingIndex, since: int) -> dict[str, Any]:
    return {
        "name": index.path.absolute().name,
        "damaged": index.damaged,
        "oldest": next(iter(index.groups), None),
        "parts": [group for part, group in index.groups.items() if part >= since],
    }


def _in_order_of_need(groups: list[ListedGroup]) -> list[ListedGroup]:
    """One group of each kind from each environment and version, then a second, and so on, at random within a kind."""
    random.Random(0).shuffle(groups)
    seen, ranks = Counter[object](), {}
    for group in groups:
        if group.id not in ranks:
            kind = frozenset((each.stop, each.truncated, bool(each.tool_errors)) for each in group.rollouts)
            seen[key := (group.env, group.version, kind)] += 1
            ranks[group.id] = seen[key], len(ranks)
    return sorted(groups, key=lambda group: ranks[group.id])
