"""Fetches from the Hugging Face hub: files of a model, or a data set through the `datasets` extra."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import ModelInfo, constants, hf_hub_download, model_info, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import filter_repo_objects, tqdm

from headrace.errors import UserError, one_line

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
HUB_NAME = re.compile(rf"(?P<id>{HUB_ID.pattern})(:(?P<subset>[\w.-]*)(:(?P<split>[\w.-]+))?)?")


class _TerminalBar(tqdm):
    """A progress bar for terminals only. The hub's client would draw its count of files into a log too."""

    def __init__(self, *args: Any, disable: bool | None = None, **kwargs: Any) -> None:
        super().__init__(*args, disable=disable or None, **kwargs)  # With None, tqdm asks the stream.


class HubModel:
    """One commit of a model: the first fetch settles which. Where the hub does not answer, its cache serves alone."""

    def __init__(self, hub_id: str, revision: str | None, not_local: str) -> None:
        """`not_local` begins the message on failure."""
        self._id = hub_id
        self._revision = revision
        self._not_local = not_local
        self.commit: str | None = None
        self.trouble: Exception | None = None
        self._info: ModelInfo | None = None
        try:  # The download asks the same without a time limit, and would wait for ever behind a silent firewall.
            self._info = model_info(hub_id, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:  # The client passes on the errors of its HTTP library.
            self.trouble = error

    def fetch(self, patterns: Sequence[str]) -> Path:
        """The folder in the hub's cache that holds the matching files."""
        try:
            folder = self._download(patterns)
        except Exception as error:  # Those of the file system too.
            raise self.undelivered("it", error) from error
        self.commit = folder.name
        return folder

    def _download(self, patterns: Sequence[str]) -> Path:
        """A mirror may serve files, but not the listing that a snapshot needs. The client then has only its cache."""
        try:
            folder = Path(
                snapshot_download(
                    self._id,
                    revision=self.commit or self._revision,
                    allow_patterns=list(patterns),
                    local_files_only=self.trouble is not None,
                    tqdm_class=_TerminalBar,
                )
            )
        except LocalEntryNotFoundError:
            files = self._file_by_file(patterns)
            if not files:
                raise
            return next(path.parents[name.count("/")] for name, path in files.items())
        if self._info and folder.name == self._info.sha:
            self._file_by_file(patterns)
        return folder

    def _file_by_file(self, patterns: Sequence[str]) -> dict[str, Path]:
        """Downloads the matching files one by one. A file that is in the cache costs no request."""
        if self._info is None or self.commit not in (None, self._info.sha):
            return {}
        names = filter_repo_objects((x.rfilename for x in self._info.siblings or ()), allow_patterns=list(patterns))
        return {name: Path(hf_hub_download(self._id, name, revision=self._info.sha)) for name in names}

    def undelivered(self, what: str, error: Exception | None = None) -> UserError:
        if isinstance(self.trouble, RevisionNotFoundError):
            return UserError(f"{self._id} has no branch, tag or commit `{self._revision}`. Correct --revision.")
        # Where the hub is switched off, what the cache lacks says more.
        cause = (error or self.trouble) if constants.HF_HUB_OFFLINE else (self.trouble or error)
        return UserError(
            f"{self._not_local}, and the hub did not deliver {what}. Check the name, the network and, "
            f"for a gated model, `hf auth login`. ({one_line(cause) if cause else 'It has no such file.'})"
        )

    @property
    def warnings(self) -> list[str]:
        if self.trouble is None or constants.HF_HUB_OFFLINE:
            return []
        return [f"{self._id} is the cached commit {self.commit}, since the hub failed. ({one_line(self.trouble)})"]


def fetch_files(hub_id: str, patterns: Sequence[str], not_local: str) -> Path:
    return HubModel(hub_id, None, not_local).fetch(patterns)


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
