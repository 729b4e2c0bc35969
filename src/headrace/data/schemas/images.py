"""A record's images, and their places in its messages.

While a record is read, an image is a mark in its message's text, so every form of record reads it as it reads text.
"""

import itertools
import re
from dataclasses import replace
from typing import Any

from headrace.data.read.files import Place, fold
from headrace.data.read.images import SUFFIXES, ImageError, ImageFile, image_file
from headrace.data.read.json_reader import parse_embedded
from headrace.data.read.notes import Notes, counted
from headrace.data.schemas.kinds import IMAGE, Chat, Pair, Preference, Record, Side, Text, TokenIds, images_of, sides_of

PLACEHOLDER = "<image>"
FILE_FIELDS = ("file_names", "file_name")  # of an ImageFolder's metadata. In other data, they name other files.
# The first that is filled counts.
IMAGE_FIELDS = ("images", "image", "image_paths", "image_path", "image_file", "img", *FILE_FIELDS)
IMAGE_TYPES = ("image", "image_url", "input_image")
_IN_A_PART = ("image", "image_url", "url", "path", "bytes", "base64")
_MARK = re.compile(f"{PLACEHOLDER}|{IMAGE}(\\d+){IMAGE}")
_PACKED_LIST = re.compile(r"""\s*\[\s*["'{]""")
_NO_IMAGE = f"Read `{PLACEHOLDER}` as text in {{count}} without images (first: {{first}})."
_UNSEEN = (
    "Read {count} as text alone, though a field seems to have an image (first: {first}). "
    "For the model to see it, name that field `images`."
)


def names_image(value: Any) -> bool:
    """True for the name of an image's file, or a list with one."""
    if isinstance(value, list):
        return any(map(names_image, value))
    return isinstance(value, str) and value.rstrip("\"'] ")[-8:].lower().endswith(SUFFIXES)  # CSV packs its lists.


def is_image_part(fields: dict[str, Any]) -> bool:
    kind = fields.get("type")
    return fold(kind) in IMAGE_TYPES if isinstance(kind, str) else any(map(fields.get, ("image", "image_url")))


class RecordImages:
    """The images of one record: those that a field lists, and those that its parts hold. Paths start at `folder`."""

    def __init__(self, place: Place, folder: str, notes: Notes) -> None:
        self._place = place
        self._folder = folder
        self._notes = notes
        self.field: dict[str, Any] = {}  # The one that lists images, if the record has it, even if it is empty.
        self.suspect: str | None = None  # An unread field that seems to have an image.
        self._has_parts = False
        self._in_parts: dict[ImageFile | int, int] = {}  # The number in the mark of each. An int is a list's index.

    def mark_of_part(self, within: str, fields: dict[str, Any]) -> str:
        """The text that stands for an image part. It removes from `fields` what it reads."""
        self._has_parts = True
        given = {key: fields.pop(key) for key in _IN_A_PART if key in fields}
        if isinstance(fields.get("source"), dict):  # Anthropic's
            given["image"] = fields.pop("source")
        fields.pop("detail", None)  # It tells OpenAI's servers how far to scale.
        if any(given.values()):
            image: ImageFile | int = self._file(within, given)
        elif type(fields.get("index")) is int:
            image = fields.pop("index")
        else:
            return PLACEHOLDER
        return f"{IMAGE}{self._in_parts.setdefault(image, len(self._in_parts))}{IMAGE}"

    def listed(self) -> list[ImageFile]:
        files = []
        for name, value in self.field.items():
            if isinstance(value, str) and _PACKED_LIST.match(value):
                value = parse_embedded(self._place, name, value)
            if isinstance(value, list):
                files += [self._file(f"{name}[{index}]", item) for index, item in enumerate(value)]
            elif value is not None:
                files.append(self._file(name, value))
        return files

    def attach(self, record: Record) -> Record:
        """The record with its images. Plain text has no place for any."""
        if isinstance(record, Preference):
            record = replace(record, chosen=self._attach(record.chosen), rejected=self._attach(record.rejected))
        else:
            record = self._attach(record)
        if not images_of(sides_of(record)[0]):
            self.count_unseen()
        return record

    def count_unseen(self) -> None:
        """Counts a record without images for a warning, if it has a `suspect`."""
        if self.suspect:
            self._notes.add(_UNSEEN, f"`{self.suspect}` in {self._place}")

    def _attach(self, side: Side) -> Side:
        if isinstance(side, TokenIds):
            return replace(side, images=tuple(self.listed()))
        return side if isinstance(side, Text) else self.with_images(side)

    def with_images(self, side: Pair | Chat) -> Pair | Chat:
        """The pair or chat with its images, and with one `IMAGE` at the place of each."""
        messages = side.messages if isinstance(side, Chat) else side.as_messages()
        if not (self.field or self._has_parts):
            if any(PLACEHOLDER in message["content"] for message in messages if message["role"] != "assistant"):
                self._notes.add(_NO_IMAGE, self._place)
            return side
        texts, images = self._placed(messages, self.listed())
        if not images:
            return side
        if isinstance(side, Pair):
            return replace(side, prompt=texts[0], images=images)
        messages = [message | {"content": text} for message, text in zip(messages, texts, strict=True)]
        return replace(side, messages=messages, images=images)

    def _placed(
        self, messages: list[dict[str, Any]], listed: list[ImageFile]
    ) -> tuple[list[str], tuple[ImageFile, ...]]:
        """The messages' texts with `IMAGE` for each mark, and the images in that order."""
        of_mark = {str(number): image for image, number in self._in_parts.items()}
        unnumbered = itertools.count()
        texts = []
        wanted: list[ImageFile | int] = []
        for message in messages:
            text = message["content"]
            if message["role"] != "assistant":
                marks = _MARK.findall(text)
                wanted += [of_mark[number] if number in of_mark else next(unnumbered) for number in marks]
                text = _MARK.sub(IMAGE, text)
            elif IMAGE in text:
                raise self._place.error("an answer has an image, which the model cannot write. Move it to a question.")
            texts.append(text)
        if not wanted:  # As in TRL, they open the first question.
            turn = next((turn for turn, message in enumerate(messages) if message["role"] == "user"), None)
            if turn is not None:
                texts[turn] = IMAGE * len(listed) + texts[turn]
                wanted += range(len(listed))
        indices = {image for image in wanted if isinstance(image, int)}
        if indices != set(range(len(listed))) and wanted != listed:  # A field may repeat the parts' own images.
            has = f"`{next(iter(self.field))}` has {len(listed):,}" if self.field else "the record has no `images`"
            raise self._place.error(
                f"the messages have {counted(len(indices), 'placeholder')} for an image, and {has}. "
                f"Give one image for each `{PLACEHOLDER}`, and for each part of the type `image` that holds none."
            )
        return texts, tuple(listed[image] if isinstance(image, int) else image for image in wanted)

    def _file(self, name: str, value: Any) -> ImageFile:
        try:
            return image_file(value, self._folder)
        except ImageError as error:
            raise self._place.error(f"`{name}` {error}") from error
