"""Image files: where a record's value says that one is, and its pixels as a viewer shows them. Nothing is fetched."""

import base64
import io
import os
import re
import stat
from dataclasses import dataclass, field
from typing import Any
from unicodedata import normalize
from urllib.parse import unquote

import numpy as np
import PIL.Image
import PIL.ImageOps

from headrace.data.read.files import describe
from headrace.errors import UserError, one_line

MAX_PIXELS = 89_478_485  # Pillow's own limit. Decoding that many takes about 1 GiB.
MAX_BYTES = 2**28
_LONGEST_PATH = 4095
SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm", ".pgm"),
    *(".heic", ".heif"),  # Phones write these, and a record that names one is refused.
)
# Some of Pillow's other formats start a program, as EPS does.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_LOCAL_URL = re.compile(r"file://(localhost(?=/))?", re.IGNORECASE)
_DATA_URL = re.compile(r"data:[^,]*;base64,", re.IGNORECASE)
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[\w+/=\s-]{32,}")  # as JPEG, PNG, GIF and WebP start
_KEYS = ("bytes", "base64", "data", "image", "image_url", "url", "path")  # Beside its content, a path is only a name.
_GIVE = "Give a file's path, or a data URL in base64."


class ImageError(UserError):
    """A fault of an image. The message lacks its subject, which is the image's name or place."""


@dataclass(frozen=True)
class ImageFile:
    """An encoded image: the file at `path`, or the `content` that its record holds."""

    path: str = ""
    content: bytes = field(default=b"", repr=False)

    def read(self) -> bytes:
        if not self.path:
            return self.content
        try:
            status = os.stat(self.path)
            if not stat.S_ISREG(status.st_mode):
                raise ImageError("is no regular file. Give the path of an image.")
            if status.st_size > MAX_BYTES:
                raise ImageError(f"has {status.st_size:,} bytes, and the limit is {MAX_BYTES:,}. Scale it down.")
            with open(self.path, "rb") as file:
                return file.read()
        except OSError as error:
            cause = error.strerror or one_line(error)
            raise ImageError(
                f"cannot be read: {cause}. Correct its path. A relative one starts at the data file's folder."
            ) from error


def image_file(value: Any, folder: str) -> ImageFile:
    """The image that `value` names or holds, in any of the usual spellings. A relative path starts at `folder`."""
    if isinstance(value, dict):
        key = next((key for key in _KEYS if value.get(key)), None)
        if key is None:
            raise ImageError(f"has no `bytes`, `path` or `url`. {_GIVE}")
        if key in ("bytes", "base64", "data") and isinstance(value[key], str):
            return _from_base64(_DATA_URL.sub("", value[key], count=1))
        return image_file(value[key], folder)
    if isinstance(value, bytes):
        return ImageFile(content=value)
    if isinstance(value, PIL.Image.Image):
        return ImageFile(content=encode(value, "BMP"))
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip():
        raise ImageError(f"is {describe(value)}. {_GIVE}")
    return _from_text(text.strip(), folder)


def _from_text(text: str, folder: str) -> ImageFile:
    if header := _DATA_URL.match(text):
        return _from_base64(text[header.end() :])
    if _BARE_BASE64.fullmatch(text):
        return _from_base64(text)
    local = _LOCAL_URL.match(text)
    if _URL.match(text) and not local:
        raise ImageError(
            f"is the URL {describe(text)}, and headrace fetches none. Download it, and give its path or a data URL."
        )
    if text.startswith("data:"):
        raise ImageError(f"is a data URL that is not in base64. {_GIVE}")
    text = text[local.end() :] if local else text
    usual = unquote(text) if local else text.replace("\\", "/")  # The data may have been listed on Windows,
    spellings = [text, usual, normalize("NFC", usual), normalize("NFD", usual)]  # or on macOS, which splits accents.
    if not (_is_path(text) and _is_path(usual)):
        raise ImageError(f"is {describe(text)}, which is no path on this system. {_GIVE}")
    paths = [os.path.join(folder, os.path.expanduser(spelling)) for spelling in spellings]
    return ImageFile(next(filter(os.path.exists, paths), paths[1]) if len(set(paths)) > 1 else paths[0])


def _is_path(text: str) -> bool:
    try:
        return len(os.fsencode(text)) <= _LONGEST_PATH and "\0" not in text
    except UnicodeEncodeError:
        return False


def _from_base64(text: str) -> ImageFile:
    text = "".join(text.split())
    try:
        return ImageFile(content=base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True))
    except ValueError as error:
        raise ImageError(f"is not valid base64 ({one_line(error)}). Encode it again.") from error


def data_url(content: bytes) -> str:
    """The spelling of an encoded image that JSON can hold."""
    try:
        kind = _open(content).get_format_mimetype()  # type: ignore[attr-defined]
    except ImageError:
        kind = "application/octet-stream"
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def stamp(path: str) -> str:
    """Changes whenever a file's content may have, or it appears or goes. The change time cannot be set back."""
    try:
        status = os.stat(path)
    except OSError:
        return "absent"
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def decode(content: bytes) -> PIL.Image.Image:
    """The image in RGB, upright and on white. Of several frames or pages it is the first, as in transformers."""
    return _as_shown(_open(content))


def encode(image: PIL.Image.Image, kind: str) -> bytes:
    """An image that is in memory, as a file of a lossless format."""
    file = io.BytesIO()
    _as_shown(image).save(file, kind, compress_level=1, icc_profile=None)
    return file.getvalue()


def _open(content: bytes) -> PIL.Image.Image:
    PIL.Image.init()
    try:
        return PIL.Image.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in PIL.Image.OPEN])
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning) as error:
        raise _too_large() from error
    except PIL.UnidentifiedImageError as error:
        if content.startswith(b"version https://git-lfs"):
            raise ImageError("is a Git LFS pointer, not the image. Run `git lfs pull` in its repository.") from error
        raise ImageError(
            f"is damaged, or is in none of the formats {', '.join(_FORMATS)}. Fetch it again, or convert it."
        ) from error
    except Exception as error:  # Pillow's parsers raise errors of many types.
        raise _damaged(error) from error


def _as_shown(image: PIL.Image.Image) -> PIL.Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise _too_large()
    try:
        image = PIL.ImageOps.exif_transpose(image)  # It decodes, and returns a copy.
    except Exception as error:
        raise _damaged(error) from error
    if image.mode.startswith(("I", "F")):  # Pillow's conversion would clip, and turn most of such an image white.
        greys = np.asarray(image)
        if image.mode == "F" or not 0 <= greys.min() <= greys.max() < 2**16:
            raise ImageError("has 32-bit values, of which no range is known. Convert it to 8 or 16 bits.")
        image = PIL.Image.fromarray((greys >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    try:
        return image if image.mode == "RGB" else image.convert("RGB")
    except ValueError as error:
        raise ImageError(f"has colours in {image.mode}, which Pillow cannot convert. Save it as RGB.") from error


def _too_large() -> ImageError:
    return ImageError(f"has more than {MAX_PIXELS:,} pixels, which is too large to decode safely. Scale it down.")


def _damaged(error: Exception) -> ImageError:
    return ImageError(f"is damaged ({one_line(error)}). Fetch or save it again.")
