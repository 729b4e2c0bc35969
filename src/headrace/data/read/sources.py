"""Expands what `--data` names (files, folders, patterns, hub data sets) into an ordered list of files."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from headrace.base.hub import HUB_NAME, fetch_data_set
from headrace.data.read.files import unreadable
from headrace.data.read.images import SUFFIXES
from headrace.data.read.notes import Notes
from headrace.errors import UserError

MEGATRON = "megatron"  # The kind of a .bin file, which stands for its .idx file too.
RECORDS = "records"  # The cache's folder for data that was given in memory.
_IN_MEMORY = re.compile(rf".*/{RECORDS}/[0-9a-f]{{32}}/[^/]+")
_KINDS = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    ".parquet": "parquet",
    ".arrows": "arrow",  # A `datasets.Dataset` from Python is kept as such a stream.
    ".txt": "text",
    **dict.fromkeys((".bin", ".idx"), MEGATRON),
}
_READ = "headrace reads .jsonl, .json, .csv, .tsv and .txt, each also as .gz or .zst, .parquet, and Megatron's .bin."
_PACKED = re.compile(r"\.(gz|zstd?)$", re.IGNORECASE)
_ARCHIVE = re.compile(r"\.(zip|7z|rar|xz|lzma|bz2|lz4|br|tgz|tar(\.\w+)?)$", re.IGNORECASE)
_LFS_POINTER = re.compile(rb"(\xef\xbb\xbf)?version https://\S+/spec/v1\s.*\boid sha256:", re.DOTALL)
_LFS_BYTES = 1024  # A pointer is shorter.
_WORDS = re.compile(r"(?i:h[eo]ld.?out)|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_HELD_OUT = re.compile(r"(test|testing|val|valid|validation|dev|eval|evaluation|h[eo]ld.?out)(s|set|data)?")
_TRAINING = re.compile(r"train(ing)?(set|data)?")
_PAPERWORK = re.compile(r"((?i:readme|licen[cs]e)|.*LICEN[CS]E)(\.txt|\.md)?|dataset_infos?\.json")

_MEGATRON_CACHE = re.compile(r"\w+Dataset_indices|.*_indexmap_.*\.npy")  # Its runs leave these beside a corpus.


@dataclass(frozen=True)
class DataSource:
    """A local file of data. `name` is what messages call it, and `kind` chooses its reader."""

    name: str
    path: str
    kind: str
    number: int = 0  # of the entry of --data or --eval-data that names it

    @property
    def image_folder(self) -> str:
        """The folder at which a relative path starts. For data that was given in memory, it is the working one."""
        return os.getcwd() if _IN_MEMORY.fullmatch(self.path) else os.path.dirname(self.path)

    def stamp(self) -> str:
        """Changes whenever the content may have, without reading it. The change time cannot be set back."""
        try:
            status = os.stat(self.path)
        except OSError as error:
            raise unreadable(self.name, error) from error
        return f"{os.path.realpath(self.path)}:{self.kind}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def find_sources(names: Sequence[str], notes: Notes, evaluating: bool = False) -> list[DataSource]:
    """Refuses what will not be read, so that no time goes into the files before it."""
    if not names:
        raise UserError("There is no data. Give --data files, folders, patterns or a hub data set.")
    kept = set(_without_indexes(names))  # A shell expands `corpus/*` to both files of each pair.
    expanded = [_expand(name, notes, evaluating) if name in kept else [] for name in names]
    sources = [replace(source, number=number) for number, files in enumerate(expanded) for source in files]
    return list(_without_links(sources, notes))


def short_names(names: Sequence[str]) -> list[str]:
    """The names of the entries of --data in metrics: each path's shortest end that tells it from the others."""
    parts = [Path(name).parts for name in names]
    deepest = max(map(len, parts))
    ends = Counter(path[-length:] for path in set(parts) for length in range(1, len(path) + 1))
    seen: Counter[str] = Counter()
    short = []
    for name, path in zip(names, parts, strict=True):
        if os.path.isabs(name):
            name = str(Path(*next((path[-n:] for n in range(1, deepest) if ends[path[-n:]] == 1), path)))
        seen[name] += 1
        short.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return short


def is_pattern(name: str) -> bool:
    return any(character in name for character in "*?[")


def index_of(path: str) -> str:
    """The .idx file of a .bin file."""
    return os.path.splitext(path)[0] + ".idx"


def is_prefix(path: str) -> bool:
    """True if `path` names a .bin file without its suffix, as Megatron does. Its cache is in a folder of that name."""
    if os.path.isfile(path) or not (os.path.exists(path + ".bin") or os.path.exists(path + ".idx")):
        return False
    return not (os.path.isdir(path) and any(_walk(path, (), Notes())))


def _without_indexes(paths: Sequence[str]) -> list[str]:
    """The paths without each .idx file whose .bin file is among them."""
    indexes = {index_of(path) for path in paths if path.endswith(".bin")}
    return [path for path in paths if path not in indexes]


def _expand(name: str, notes: Notes, evaluating: bool) -> list[DataSource]:
    path = os.path.expanduser(name)
    if is_prefix(path):
        return [_file(path + ".bin")]
    if os.path.isdir(path):
        return _folder(path, notes, evaluating)
    if not os.path.exists(path):
        if is_pattern(path):
            return _matches(path)
        if HUB_NAME.fullmatch(name) and named_kind(name) is None:
            parts = fetch_data_set(name)
            return [
                DataSource(f"{name}, part {number}" if parts[1:] else name, part, "arrow")
                for number, part in enumerate(parts, start=1)
            ]
    return [_file(path)]


def _without_links(sources: list[DataSource], notes: Notes) -> Iterator[DataSource]:
    """A file counts under the first of its paths. Giving that very path again is a way to weight it."""
    first_paths: dict[object, str] = {}
    for source in sources:
        status = os.stat(source.path)
        path = os.path.abspath(source.path)
        # Only hard links need the inode, which some mounts of object stores make up.
        identity = (status.st_dev, status.st_ino) if status.st_nlink > 1 else os.path.realpath(path)
        if first_paths.setdefault(identity, path) == path:
            yield source
        else:
            notes.add("Passed over {count} to a file that is read already (first: {first}).", source.name, "link")


def named_kind(path: str) -> str | None:
    """The file format that the suffix names."""
    return _KINDS.get(Path(_PACKED.sub("", path).lower()).suffix)


def _check_is_file(path: str) -> None:
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise UserError(f"{path} is a pipe or a device, which cannot be read twice. Write the data to a file.")
        with open(path, "rb") as file:
            head = file.read(_LFS_BYTES)
    except OSError as error:
        raise unreadable(path, error) from error
    if len(head) < _LFS_BYTES and _LFS_POINTER.match(head):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")


def _megatron_pair(path: str) -> DataSource:
    """The .bin file of the pair that `path` belongs to."""
    if _PACKED.search(path):
        raise UserError(f"{path} is compressed, and Megatron's files are read in place. Unpack it.")
    tokens = path.removesuffix(".idx") + ".bin" if path.endswith(".idx") else path
    _check_is_file(tokens)
    if not os.path.exists(index_of(tokens)):
        raise UserError(
            f"{tokens} has no index {index_of(tokens)}, so its dtype and its documents are unknown. "
            "Put the index beside it, or make both with Megatron-LM's tools/preprocess_data.py."
        )
    _check_is_file(index_of(tokens))
    return DataSource(tokens, tokens, MEGATRON)


def _file(path: str) -> DataSource:
    _check_is_file(path)
    kind = named_kind(path)
    if kind == MEGATRON:
        return _megatron_pair(path)
    if _ARCHIVE.search(path) and kind is None:
        raise UserError(f"{path} is an archive that cannot be read: {_READ} Unpack it.")
    if kind is None or (kind == "parquet" and _PACKED.search(path)):
        raise UserError(f"{path} is not a kind of file that can be read: {_READ} Convert or rename it.")
    return DataSource(path, path, kind)


def _matches(pattern: str) -> list[DataSource]:
    paths = sorted(path for path in glob.glob(pattern, recursive=True) if not os.path.isdir(path))
    paths = _without_indexes(paths) or sorted(glob.glob(pattern + ".bin", recursive=True))  # It may be of prefixes.
    if not paths:
        raise UserError(f"The pattern {pattern} matches no file. Check it, and the folder that you are in.")
    return [_file(path) for path in paths]


def _folder(folder: str, notes: Notes, evaluating: bool) -> list[DataSource]:
    """A file that cannot be read is refused here too: passing over it would train on a part of the data."""
    paths = _without_indexes(sorted(_walk(folder, (), notes)))
    if not paths:
        raise UserError(f"The folder {folder} holds no data file. {_READ}")
    paths = _of_one_split(folder, paths, notes, evaluating)
    others = [path for path in paths if named_kind(path) is None]
    if others:
        raise UserError(
            f"The folder {folder} holds {others[0]}, which is not a kind of file that can be read: {_READ} "
            f"Move it away, or choose files with a pattern such as '{os.path.join(folder, '*.jsonl')}'."
        )
    return [_file(path) for path in paths]


def _walk(folder: str, above: tuple[str, ...], notes: Notes) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:
        notes.add("Passed over {count} to a folder that is read already (first: {first}).", folder, "link")
        return
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise unreadable(folder, error) from error
    for name in names:
        path = os.path.join(folder, name)
        if _MEGATRON_CACHE.fullmatch(name) or name.lower().endswith(SUFFIXES):  # Records name their images.
            continue
        if os.path.isdir(path):
            if not name.startswith((".", "__")):
                yield from _walk(path, (*above, real), notes)
        elif not name.startswith((".", "_SUCCESS")) and not _PAPERWORK.fullmatch(name):
            yield path


def _of_one_split(folder: str, paths: list[str], notes: Notes, evaluating: bool) -> list[str]:
    """The files without those of the other split, unless the folder has no others: then it was named for them."""
    if evaluating:
        unwanted = "training"
        sentence = "Did not evaluate on {count} named as training data (first: {first}). Name such a file to use it."
    else:
        unwanted = "held out"
        sentence = (
            "Did not train on {count} named as test or validation data (first: {first}). "
            "Name such a file in --eval-data or --data to use it."
        )
    passed_over = {path for path in paths if _split(folder, path) == unwanted}
    if len(passed_over) == len(paths):
        return paths
    for path in sorted(passed_over):
        notes.add(sentence, path, "file")
    return [path for path in paths if path not in passed_over]


def _split(folder: str, path: str) -> str | None:
    """The split that the names below `folder` put a file in. A link within the folder also has those of its target."""
    names = Path(path).relative_to(folder).parts
    target = Path(os.path.realpath(path))
    root = os.path.realpath(folder)
    if target.is_relative_to(root):
        names += target.relative_to(root).parts
    split = None
    for name in names:
        words = [word.lower() for word in _WORDS.findall(name)]
        if any(map(_TRAINING.fullmatch, words)):  # Also `train_val` and `train_test_split`.
            split = "training"
        elif any(map(_HELD_OUT.fullmatch, words)):
            return "held out"
    return split
