"""Images in an input. A local one is inlined, so that editing it changes the task."""

import re
from base64 import b64encode
from pathlib import Path
from typing import Any

from evalmill._util.input_limits import MB
from evalmill.errors import UsageError

MAX_IMAGE_SIZE = 20 * MB

_SIGNATURES = rb"(?s)(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)"
_REMOTE = r"(?i)data:|https?://|gs://"
_IMAGE_NAME = r"(?i)^data:image/|^https?://|\.(png|jpe?g|gif|webp|bmp|tiff?|heic|svg)\s*$"


def media_type(content: bytes) -> str | None:
    match = re.match(_SIGNATURES, content)
    return f"image/{match.lastgroup}" if match else None


def data_url(content: bytes) -> str:
    return f"data:{media_type(content)};base64,{b64encode(content).decode()}"


def looks_like_image(value: Any) -> bool:
    """Tells a picture from whatever else a column named `image` may hold, such as a container's name."""
    if isinstance(value, list):
        return any(map(looks_like_image, value))
    source = _source(value)
    return isinstance(source, str) and bool(re.search(_IMAGE_NAME, source))


def image_part(image: Any, folder: Path) -> dict[str, Any]:
    """A content part in OpenAI's form, from a path, a URL or an object that holds one."""
    source = _source(image)
    if not isinstance(source, str) or not source.strip():
        raise UsageError("an image has no source. Give it a path or a URL.")
    source = source.strip()
    url = source if re.match(_REMOTE, source) else data_url(_read(folder / source.removeprefix("file://")))
    detail = {"detail": image["detail"]} if isinstance(image, dict) and image.get("detail") else {}
    return {"type": "image_url", "image_url": {"url": url, **detail}}


def _source(image: Any) -> Any:
    if not isinstance(image, dict):
        return image
    if image.get("type") == "base64":
        return f"data:{image.get('media_type')};base64,{image.get('data')}"
    keys = ("image_url", "image", "source", "bytes", "url", "path")
    return next((_source(image[key]) for key in keys if image.get(key)), None)


def _read(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise UsageError(f"the image {path} does not exist. Its path starts from the case file's folder.")
        if path.stat().st_size > MAX_IMAGE_SIZE:
            raise UsageError(f"the image {path} is larger than {MAX_IMAGE_SIZE // MB} MB. Scale it down.")
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the image {str(path)[:200]}: {error.strerror}.") from None
    # A case file may come from anyone, and must not be able to send other local files to a provider.
    if not media_type(content):
        raise UsageError(f"{path} is not a PNG, JPEG, GIF or WebP image. Convert it to one.")
    return content
