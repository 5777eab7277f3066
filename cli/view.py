"""Write one HTML page that shows an eval run."""

import argparse
from pathlib import Path

from ..evals.folder import Folder
from ..evals.page import write_page
from ..protocol.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="the run's folder; the run may still be going")
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="the page (default: DIR/view.html)")


def run(args: argparse.Namespace) -> int:
    folder = Folder(args.folder)
    page: Path = args.output or folder.path / "view.html"
    if page.suffix.lower() not in (".html", ".htm"):  # Also keeps a slip from replacing the results.
        raise SetupError(f"-o names the page to write, so it must end in .html, and {page} does not.")
    try:
        write_page(folder, folder.read_plan(), page)
    except OSError as error:
        raise SetupError(f"cannot write {page}: {error}. Give -o a file in a folder that you can write to.") from None
    print(page)
    return 0
