"""Puts in order what a run that was killed, or could not publish, has left in its folder."""

import re
from pathlib import Path

from headrace.checkpoint.write.publish import NAME_TAKEN, draft_of, progress_of, publish_draft, remove, unpublished

_UNNAMED = re.compile(r"\.(?P<name>final|adapter|checkpoint-[0-9]+)\.(?P<stage>partial|retired)")
_SAME_IN_A_RUN = ("options", "config", "weights", "data")
_PROBE = re.compile(r"\.?\.probe-[0-9a-f]{32}(\.partial)?")


def _settle_retired(retired: Path, folder: Path) -> None:
    """An export whose replacement was only begun comes back. A checkpoint was retired for good."""
    if folder.name.startswith("checkpoint-") or folder.exists() or progress_of(retired) is None:
        remove(retired)
    else:
        retired.rename(folder)


def _settle_draft(folder: Path) -> None:
    draft = draft_of(folder)
    drafted, published = progress_of(draft), progress_of(folder)
    if drafted is None:
        remove(draft)
    elif published is not None and any(published.run.get(key) != drafted.run.get(key) for key in _SAME_IN_A_RUN):
        raise unpublished(draft, folder, NAME_TAKEN)
    elif published is not None and published.step >= drafted.step:
        remove(draft)  # After a swap, the draft's name holds the step that was replaced.
    else:
        publish_draft(folder)


def tidy(run_folder: Path) -> None:
    for path in sorted(run_folder.iterdir(), reverse=True):  # A retired folder comes before its draft.
        if _PROBE.fullmatch(path.name):
            remove(path)
        elif (found := _UNNAMED.fullmatch(path.name)) and found["stage"] == "retired":
            _settle_retired(path, run_folder / found["name"])
        elif found:
            _settle_draft(run_folder / found["name"])
