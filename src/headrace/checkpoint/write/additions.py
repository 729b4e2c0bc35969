"""What a user has added to an export or changed in it outlives the export's replacement."""

import filecmp
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from headrace.checkpoint.formats.manifest import EXPORT
from headrace.checkpoint.formats.model_card import MODEL_CARD

_OF_ONE_STEP = re.compile(rf"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|{re.escape(EXPORT)}")


def carry_over(old: Path, new: Path, top: bool = True) -> Iterator[Path]:
    """Copies, so that `old` stays whole until it is replaced. A file that `new` has otherwise becomes NAME.old.

    Yields what is to be flushed.
    """
    if old.is_symlink():  # Only the link is replaced.
        return
    for path in sorted(old.iterdir(), reverse=True):  # NAME.old comes before NAME, and so keeps its name.
        if top and _OF_ONE_STEP.fullmatch(path.name):
            continue
        target = new / path.name
        if path.is_dir() and not path.is_symlink():
            target.mkdir(exist_ok=True)
            yield from carry_over(path, target, top=False)
            continue
        if top and path.name == MODEL_CARD:  # It is the user's to edit, and ours says nothing of the step.
            target.unlink(missing_ok=True)
        while os.path.lexists(target) and not _same(path, target):
            target = target.with_name(f"{target.name}.old")
        if not os.path.lexists(target):
            _copy(path, target)
        if target.is_file():
            yield target
    yield new


def _same(a: Path, b: Path) -> bool:
    return a.is_file() and b.is_file() and filecmp.cmp(a, b, shallow=False)


def _copy(path: Path, target: Path) -> None:
    try:
        os.link(path, target, follow_symlinks=False)  # It may be a GGUF as large as the model.
    except (OSError, NotImplementedError):
        shutil.copy2(path, target, follow_symlinks=False)
