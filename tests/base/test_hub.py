"""Files from the hub, with a stand-in for its client."""

import sys

import pytest

from headrace.base import hub
from headrace.errors import UserError


@pytest.mark.parametrize("terminal", [False, True])
def test_a_download_draws_its_bar_only_on_a_terminal(monkeypatch, capsys, terminal):
    def download(name, allow_patterns, tqdm_class, **_):
        list(tqdm_class(allow_patterns, desc="Fetching"))
        return "folder"

    monkeypatch.setattr(hub, "snapshot_download", download)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    # The demo, in an earlier test, turns all bars off.
    monkeypatch.setattr(sys.modules[hub.tqdm.__module__], "are_progress_bars_disabled", lambda name=None: False)
    hub.fetch_files("owner/name", ["config.json"], "")
    assert ("Fetching" in capsys.readouterr().err) == terminal


def test_a_failed_download_is_one_message(monkeypatch):
    def download(name, **_):
        raise OSError("no\nroute")

    monkeypatch.setattr(hub, "snapshot_download", download)
    with pytest.raises(UserError, match=r"^It is no folder, and the hub did not deliver it\..*\(no route\)$"):
        hub.fetch_files("owner/name", ["config.json"], "It is no folder")
