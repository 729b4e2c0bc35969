"""Fetches from the Hugging Face hub: files of a model, or a data set through the `datasets` extra."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils import tqdm

from headrace.errors import UserError, one_line

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
HUB_NAME = re.compile(rf"(?P<id>{HUB_ID.pattern})(:(?P<subset>[\w.-]*)(:(?P<split>[\w.-]+))?)?")


class _TerminalBar(tqdm):
    """The hub's client would draw its count of files into a log too. With `disable=None`, tqdm asks the stream."""

    def __init__(self, *args: Any, disable: bool | None = None, **kwargs: Any) -> None:
        super().__init__(*args, disable=disable or None, **kwargs)


def fetch_files(hub_id: str, patterns: Sequence[str], not_local: str) -> Path:
    """The folder in the hub's cache that holds a model's matching files. `not_local` begins the message on failure."""
    try:
        return Path(snapshot_download(hub_id, allow_patterns=list(patterns), tqdm_class=_TerminalBar))
    except Exception as error:  # The hub client passes on the errors of its HTTP library, and of the file system.
        raise UserError(
            f"{not_local}, and the hub did not deliver it. "
            f"Check the name, the network and, for a gated model, `hf auth login`. ({one_line(error)})"
        ) from error


def fetch_data_set(name: str) -> list[str]:
    """The Arrow files, in the cache of `datasets`, that hold `owner/name[:subset[:split]]`."""
    parts = HUB_NAME.fullmatch(name)
    assert parts is not None
    try:
        import datasets
    except ImportError as error:
        raise UserError(
            f"{name} is no local file or folder. Check the path, or for a hub data set install the extra: "
            "pip install 'headrace[datasets]'."
        ) from error
    try:
        # Releases before 4.0 would offer to run a data set's loading script.
        loaded = datasets.load_dataset(
            parts["id"],
            parts["subset"] or None,
            split=parts["split"] or "train",
            keep_in_memory=False,
            trust_remote_code=False,
        )
    except Exception as error:  # It passes on the errors of its HTTP library and of every file format.
        raise UserError(
            f"{name} is no local file or folder, and the hub did not deliver it as a data set. Check the name "
            f"(owner/name:subset:split), the network and, for gated data, `hf auth login`. ({one_line(error)})"
        ) from error
    return [file["filename"] for file in loaded.cache_files]
