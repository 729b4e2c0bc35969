"""Fetches a data set from the Hugging Face hub, through the `datasets` extra."""

import re

from headrace.errors import UserError, one_line

HUB_NAME = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[\w.-]*)(:(?P<split>[\w.-]+))?)?")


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
