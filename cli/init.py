"""Write a working environment, with a task file and a test."""

import argparse
import importlib.util
import keyword
import re
import shlex
from importlib.resources import files
from pathlib import Path
from string import Template

from ..protocol.errors import SetupError

# From a file that is written to the template that it is made of.
FILES = {"${module}.py": "init_env.tmpl", "tasks.jsonl": "init_tasks.tmpl", "test_${module}.py": "init_test.tmpl"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the folder to make, which also names the environment")


def run(args: argparse.Namespace) -> int:
    folder = Path(args.name.removesuffix(".py")).expanduser()
    words = re.findall(r"[A-Za-z0-9]+", folder.resolve().name)
    if not args.name.strip() or not words or words[0][0].isdigit():
        raise SetupError(
            f"{args.name!r} cannot name a Python module. Start it with a letter, as in: rolloutd init my-env"
        )
    module, class_name = "_".join(words).lower(), "".join(word[0].upper() + word[1:] for word in words)
    if keyword.iskeyword(module) or _is_taken(module, folder):
        module += "_env"
    if keyword.iskeyword(class_name) or class_name in ("Env", "Task", "Trace", "Rollout", "Exercise", "BaseModel"):
        class_name += "Env"
    names = {"module": module, "cls": class_name}
    paths = {folder / Template(name).substitute(names): template for name, template in FILES.items()}
    if existing := [str(path) for path in paths if path.exists()]:
        raise SetupError(f"{existing[0]} exists, so nothing was written. Pick another name.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, template in paths.items():
            text = files("rolloutd.cli").joinpath(template).read_text(encoding="utf-8")
            path.write_text(Template(text).substitute(names), encoding="utf-8")
    except OSError as error:
        raise SetupError(f"cannot write {error.filename}: {error.strerror}") from None
    env = shlex.quote(str(folder / f"{module}.py"))
    print(f"Wrote {', '.join(map(str, paths))}. Try:\n")
    print(f"  rolloutd check {env}\n  pytest {shlex.quote(str(folder))}\n  rolloutd eval {env} --model toy")
    return 0


def _is_taken(module: str, folder: Path) -> bool:
    """Whether a library has this name, and would be imported by the test in the environment's place."""
    spec = importlib.util.find_spec(module)
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve().parent != folder.resolve()
