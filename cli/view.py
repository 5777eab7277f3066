"""Write one HTML page that shows an eval or a recording, or serve a page that follows a recording."""

import argparse
import asyncio
import shlex
import sys
from pathlib import Path

from ..evals.folder import Folder
from ..evals.page import write_page
from ..evals.page_recording import serve_recording_page, write_recording_page
from ..evals.recorded import RecordingIndex
from ..protocol.errors import SetupError
from ..protocol.recording import MANIFEST


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = "an eval, a recording, or a file from save_traces; the run may still be going"
    parser.add_argument("folder", metavar="DIR", type=Path, help=source)
    how = parser.add_mutually_exclusive_group()
    how.add_argument("-o", "--output", metavar="FILE", type=Path, help="the page (default: DIR/view.html)")
    how.add_argument("--serve", action="store_true", help="follow a recording as it grows, with a server on loopback")
    parser.add_argument("--port", type=int, metavar="N", help="for --serve (default: a free one)")


def run(args: argparse.Namespace) -> int:
    source: Path = args.folder.absolute()
    is_eval = (source / "config.toml").is_file() and not (source / MANIFEST).is_file()
    if args.port is not None and not (args.serve and 0 <= args.port < 2**16):
        raise SetupError("--port goes with --serve, and takes a number up to 65535.")
    if args.serve:
        if is_eval:
            raise SetupError(f"--serve is for recordings, and {source} is an eval. Leave the flag out.")
        asyncio.run(serve_recording_page(_index_of(source), args.port or 0, lambda url: print(url, flush=True)))
        return 0
    page: Path = args.output or (source.with_name(f"{source.name}.html") if source.is_file() else source / "view.html")
    if page.suffix.lower() not in (".html", ".htm"):  # Also keeps a slip from replacing the results.
        raise SetupError(f"-o names the page to write, so it must end in .html, and {page} does not.")
    try:
        if is_eval:
            write_page(folder := Folder(source), folder.read_plan(), page)
        elif left_out := write_recording_page(_index_of(source), page):
            command = f"rolloutd view {shlex.quote(str(args.folder))} --serve"
            print(f"The page lacks the conversations of {left_out:,} groups. For all: {command}", file=sys.stderr)
    except OSError as error:
        raise SetupError(f"cannot write {page}: {error}. Give -o a file in a folder that you can write to.") from None
    print(page)
    return 0


def _index_of(source: Path) -> RecordingIndex:
    index = RecordingIndex(source)
    try:
        index.update()
    except OSError as error:
        raise SetupError(f"cannot read {source}: {error}") from None
    if index.damaged and not index.groups:
        raise SetupError(f"{source} holds no traces. It needs one on each line, as JSON in UTF-8.")
    return index
