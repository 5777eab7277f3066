"""What an image is built from: a Dockerfile with the operator's images in place of its own, and a context."""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ...protocol.text import decode_text
from ..folders import walk

_FROM = re.compile(r"(\s*FROM\s+(?:--\S+\s+)*)(\S+)(?:\s+AS\s+(\S+))?\s*", re.IGNORECASE)
_SPLIT_FROM = re.compile(r"(?<!\\\n)^[ \t]*FROM[ \t](?:.*\\[ \t]*\n)+", re.IGNORECASE | re.MULTILINE)
_ARG = re.compile(r"""\s*ARG\s+(\w+)=["']?([^"'\s]*)""", re.IGNORECASE)
_FLAG = re.compile(r"((?:--|,)from=|=from=)([^\s,]+)")
_USES_CONTEXT = re.compile(r"^\s*(COPY|ADD)\s|--mount", re.IGNORECASE | re.MULTILINE)
_HEREDOC = re.compile(r"""\s*(?:RUN|COPY|ADD)\s.*(?<![<(])<<-?["']?([A-Za-z_]\w*)""", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class ImageSource:
    dockerfile: str  # its text
    context: Path | None  # None if the Dockerfile takes nothing from it
    ignored: str = ""  # the text of .dockerignore

    def files(self) -> Iterator[Path]:
        """Those of the context that a build gets."""
        if (context := self.context) is None:
            return
        lines = [line for line in map(str.strip, self.ignored.splitlines()) if line and not line.startswith("#")]
        rules = [(line.startswith("!"), _pattern(line.removeprefix("!").strip())) for line in lines]

        def kept(path: Path) -> bool:
            name = str(path.relative_to(context))
            return next((keep for keep, pattern in reversed(rules) if pattern.fullmatch(name)), True)

        has_exceptions = any(keep for keep, _ in rules)
        yield from filter(kept, walk(context, lambda folder: has_exceptions or kept(folder)))


def read_source(dockerfile: str, context: str | None, images: Mapping[str, str], variables: list[str]) -> ImageSource:
    path = Path(dockerfile, "Dockerfile") if Path(dockerfile).is_dir() else Path(dockerfile)
    text, folder = _text(path), Path(context or path.parent)
    ignores = (Path(f"{path}.dockerignore"), folder / ".containerignore", folder / ".dockerignore")
    ignored = next((_text(each) for each in ignores if each.is_file()), "")
    rewritten = rewrite(text, images, [f"ARG {name}" for name in variables])
    return ImageSource(rewritten, folder if _USES_CONTEXT.search(text) else None, ignored)


def map_image(image: str, images: Mapping[str, str]) -> str:
    """An exact name wins, then the name without its digest, then the first pattern. A `*` carries over."""
    full = full_name(image)
    undigested = full_name(image.partition("@")[0])
    for name in (full, undigested):
        for key, value in images.items():
            if "*" not in key and full_name(key) == name:
                return value
    for key, value in images.items():
        pattern = "(.*)".join(map(re.escape, key.split("*")))
        if "*" in key and (found := re.fullmatch(pattern, full) or re.fullmatch(pattern, image)):
            return value.replace("*", found[1])
    return image


def rewrite(dockerfile: str, images: Mapping[str, str], added: list[str]) -> str:
    """Map the images that a Dockerfile names, and put the `added` lines at the start of each of its stages."""
    lines: list[str] = []
    defaults: dict[str, str] = {}
    stages, started, continued, heredoc = {"scratch"}, False, False, None

    def mapped(written: str) -> str:
        name = re.sub(r"\$\{?(\w+)(?::-([^}]*))?\}?", lambda m: defaults.get(m[1]) or m[2] or m[0], written)
        if name.lower() in stages or name.isdecimal() or "$" in name:
            return written
        return other if (other := map_image(name, images)) != name else written

    for line in _SPLIT_FROM.sub(lambda found: re.sub(r"\\[ \t]*\n", "", found[0]), dockerfile).split("\n"):
        if heredoc:
            heredoc = None if line.strip() == heredoc else heredoc
        elif not continued and (found := _FROM.fullmatch(line)):
            line = "\n".join([found[1] + mapped(found[2]) + line[found.end(2) :], *added])
            stages.add((found[3] or "").lower())
            started = True
        elif not started and (found := _ARG.match(line)):
            defaults[found[1]] = found[2]
        elif re.match(r"\s*(COPY|RUN)\s+--", line, re.IGNORECASE):
            line = _FLAG.sub(lambda flag: flag[1] + mapped(flag[2]), line, count=1)
        if not heredoc and (found := _HEREDOC.match(line)):
            heredoc = found[1]
        if line.strip() and not line.lstrip().startswith("#"):
            continued = line.rstrip().endswith("\\")
        lines.append(line)
    return "\n".join(lines)


def _text(path: Path) -> str:
    return decode_text(path.read_bytes())[0].replace("\r\n", "\n")


def full_name(image: str) -> str:
    first, slash, _ = image.partition("/")
    if not slash or not ("." in first or ":" in first or first == "localhost"):
        image = f"docker.io/{image}"
    if image.startswith("docker.io/") and image.count("/") == 1:
        image = image.replace("/", "/library/")
    return image if ":" in image.rpartition("/")[2] else f"{image}:latest"


def _pattern(rule: str) -> re.Pattern[str]:
    """A rule of .dockerignore matches a path from the context's top, and all that is below it."""
    parts = []
    for token in re.findall(
        r"\*\*/?|\[[^]]+\]|\\?.", "/".join(part for part in rule.split("/") if part not in ("", "."))
    ):
        if token.startswith("["):
            parts.append(fnmatch.translate(token.replace("[^", "[!"))[:-2])
        else:
            parts.append({"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}.get(token) or re.escape(token[-1]))
    return re.compile("".join(parts) + "(/.*)?", re.DOTALL)
