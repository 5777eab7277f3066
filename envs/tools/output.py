"""Turns what a tool returns into text and images for the model."""

import base64
import dataclasses
import io
import re
import sys
from collections import deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from msgspec import Struct, structs
from pydantic import BaseModel

from ...protocol.codec import EncodeError, to_json
from ...protocol.errors import Failure
from ...protocol.trace import Phase
from ...protocol.wording import clip, describe

MAX_RESULT = 16 * 2**20  # Characters.
MAX_DEPTH = 32
SMALLEST_FRAME = 32  # Pixels. A smaller array of bytes may be a game's board, which a model reads as numbers.
IMAGE_MARK = "[image]"  # Stands in the text where an image was.

# Each with its end or its length, so that text which only starts like an image stays text.
_FORMATS = {
    "png": re.compile(rb"\x89PNG\r\n\x1a\n\0\0\0\rIHDR.*IEND", re.DOTALL),
    "jpeg": re.compile(rb"\xff\xd8\xff.*\xff\xd9", re.DOTALL),
    "gif": re.compile(rb"GIF8[79]a.*\0;\Z", re.DOTALL),
    "webp": re.compile(rb"RIFF...\0WEBPVP8", re.DOTALL),
}
_NEEDS_CONVERTING = re.compile(rb"II\*\0|MM\0\*|BM....\0\0\0\0..\0\0", re.DOTALL)  # TIFF and BMP.
# In JSON, these show that a value may hold an image: its bytes in base64, or a content part.
_HINTS = re.compile(rb'"(?:iVBORw0KGg|/9j/|R0lGOD|UklGR|type":"(?:image|input_|text"))')


class ToolOutput(Struct):
    text: str
    images: tuple[str, ...] = ()  # URLs, most often `data:` ones.
    is_error: bool = False


def quick_output(result: Any) -> ToolOutput | None:
    """The output for a result that plainly holds no image. For any other, None: `read_output` may take a while."""
    if isinstance(result, str):
        return ToolOutput(clip(result, MAX_RESULT))
    if type(result) not in (dict, list):
        if isinstance(result, ToolOutput):
            return result
        if result is None or isinstance(result, (int, float)):
            return ToolOutput(_as_text(result))
        if isinstance(result, (bytes, bytearray, memoryview)) or _is_frame(result):
            return None
    try:
        data = to_json(result)
    except EncodeError:
        return None
    text = data.decode()
    return None if "[[[" in text or _HINTS.search(data) else ToolOutput(clip(text, MAX_RESULT))


def read_output(result: Any) -> ToolOutput:
    """Raises Failure for an image that cannot be sent."""
    images: list[str] = []
    try:
        marked = _take_images(result, images, MAX_DEPTH)
    except Exception as error:
        raise unusable_image(f"it cannot be encoded ({describe(error)})") from error
    if images:
        result = marked
    parts = result if isinstance(result, list | tuple) else [result]
    texts = [_text_of_part(part) for part in parts]
    if texts and all(
        text is not None or (images and isinstance(part, str)) for part, text in zip(parts, texts, strict=True)
    ):
        result = "\n".join(part if text is None else text for part, text in zip(parts, texts, strict=True))
    return ToolOutput(clip(_as_text(result), MAX_RESULT), tuple(images))


def unusable_image(reason: str) -> Failure:
    return Failure(f"a tool returned an image, but {reason}", phase=Phase.TOOL, code="tool_image")


def data_url(mime_type: str, encoded: str) -> str:
    return f"data:{mime_type};base64,{encoded}"


def _take_images(value: Any, images: list[str], depth: int) -> Any:
    """The value with a mark in place of each image, which is added to `images`."""
    if value is None or isinstance(value, str | int | float) or not depth:
        return value
    if url := _image_url(value):
        images.append(url)
        return IMAGE_MARK
    if isinstance(value, BaseModel):
        value = dict(value)
    elif isinstance(value, Struct):
        value = structs.asdict(value)
    elif isinstance(value, SimpleNamespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _take_images(item, images, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return [_take_images(item, images, depth - 1) for item in value]
    return value


def _image_url(value: Any) -> str | None:
    if isinstance(value, io.BytesIO):
        value = value.getvalue()
    if isinstance(value, bytes | bytearray | memoryview):
        return _url_of_bytes(bytes(value))
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
        return _url_of_pillow(value)
    if _is_frame(value):
        from PIL import Image

        return _url_of_pillow(Image.fromarray(value))
    if hasattr(type(value), "savefig"):  # A matplotlib figure.
        value.savefig(file := io.BytesIO(), format="png")
        return _url_of_bytes(file.getvalue())
    if hasattr(type(value), "to_image_content"):  # The MCP SDK's Image.
        value = value.to_image_content()
    return _url_of_part(dict(value) if isinstance(value, BaseModel) else value)


def _is_frame(value: Any) -> bool:
    """Whether it is an array of RGB or RGBA pixels, as a simulator renders."""
    if not hasattr(value, "__array_interface__") or str(getattr(value, "dtype", "")) != "uint8":
        return False
    return len(shape := value.shape) == 3 and min(shape[:2]) >= SMALLEST_FRAME and shape[2] in (3, 4)


def _url_of_part(part: Any) -> str | None:
    """Reads an image part of OpenAI's two APIs, of Anthropic's or of MCP. A record that only says "image" is none."""
    match part:
        case {"type": "image_url" | "input_image", "image_url": str(url) | {"url": str(url)}} | {
            "type": "image",
            "source": {"type": "url", "url": str(url)},
        }:
            if not url.startswith(("data:", "http://", "https://")):
                raise ValueError(f"its URL {url!r:.60} starts with none of data:, http:// and https://")
            return url
        case (
            {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}
            | {"type": "image", "mimeType": str(kind), "data": str(data)}
            | {"type": "image", "mime_type": str(kind), "data": str(data)}
        ):
            return data_url(kind, data)
        case {"type": "image", "image": str(url)} | {"type": "image", "url": str(url)} if url.startswith("data:image/"):
            return url
    return None


def _url_of_bytes(data: bytes) -> str | None:
    for name, pattern in _FORMATS.items():
        if pattern.match(data):
            return data_url(f"image/{name}", base64.b64encode(data).decode())
    if _NEEDS_CONVERTING.match(data):
        from PIL import Image

        try:
            return _url_of_pillow(Image.open(io.BytesIO(data)))
        except OSError:  # It only starts like an image.
            return None
    return None


def _url_of_pillow(image: Any) -> str | None:
    file = io.BytesIO()
    (image if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else image.convert("RGB")).save(file, "PNG")
    return _url_of_bytes(file.getvalue())


def _text_of_part(part: Any) -> str | None:
    fields = part.model_dump(exclude_none=True) if isinstance(part, BaseModel) else part
    match fields:
        case {"type": "text" | "input_text", "text": str(text), **others} if not others:
            return text
    return None


def _as_text(result: Any) -> str:
    if isinstance(result, str):
        return result
    if result is None:
        return ""
    if isinstance(result, bytes):
        return result.decode(errors="replace")
    try:
        return str(result) if isinstance(result, float) else to_json(result).decode()  # JSON has no infinity.
    except EncodeError:
        try:
            return str(result)
        except ValueError as error:  # An integer with more digits than Python will print.
            return f"Error: {describe(error)}"
