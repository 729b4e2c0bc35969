"""A rank that vanishes without closing a connection, as when its machine is lost."""

import queue

import torch.distributed as dist

from headrace.runtime import watchdog


def test_a_silent_rank_is_reported_once_and_a_beating_one_is_not(monkeypatch, capsys):
    exits = queue.Queue()

    def leave(code, message=""):
        exits.put(code)
        raise SystemExit

    monkeypatch.setattr(watchdog, "_exit", leave)
    monkeypatch.setattr(watchdog, "_BEAT_SECONDS", 0.01)
    monkeypatch.setattr(watchdog, "_SILENCE_SECONDS", 1.0)
    monkeypatch.setattr("threading.excepthook", lambda _: None)
    store = dist.HashStore()
    dogs = [watchdog.Watchdog(store, rank, 3, 3, follow_parent=False) for rank in range(3)]
    dogs[2].stop()
    assert [exits.get(timeout=20) for _ in range(2)] == [2, 2]
    for dog in dogs:
        dog.stop()
    assert [line[:40] for line in capsys.readouterr().err.splitlines()] == ["error: Rank 2 has given no sign of life "]
