"""Two runs with one seed give the same bits, on sequences long enough for the order of a sum to vary."""

import pytest
import torch

from tests.oracle import load_tensors
from tests.tiny import FAMILIES, command, documents, read_metrics, save_model, write_jsonl

MODEL = FAMILIES["qwen3_moe"] | {"head_dim": 64, "max_position_embeddings": 2048}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("lengths", "flags", "backend"),
    [([2048] * 8, ["--deterministic"], "triton"), ([1300, 700] * 8, [], "triton"), ([2048] * 8, [], "cudnn")],
)
def test_only_cudnn_keeps_a_run_from_repeating(tmp_path, capsys, lengths, flags, backend):
    model, data = save_model(tmp_path / "model", MODEL), write_jsonl(tmp_path / "data.jsonl", documents(lengths))
    options = {"model": model, "data": data, "seq_len": 2048, "global_batch_size": 4, "max_steps": 4}
    options |= {"device": "cuda", "dtype": "bfloat16", "learning_rate": 1e-2}
    for name in "ab":
        assert command("train", *flags, **options, output_dir=tmp_path / name) == 0
        assert f"{backend} attention" in "".join(capsys.readouterr())
    a, b, start = (load_tensors(x) for x in (tmp_path / "a" / "final", tmp_path / "b" / "final", model))
    assert not any(torch.equal(a[name], start[name]) for name in a if "q_proj" in name)
    if backend == "triton":
        assert all(torch.equal(a[name], b[name]) for name in a)
        return
    # cuDNN's backward sums in no fixed order. So only the first forward repeats, and the rest stays near.
    losses, again = ([step["loss"] for step in read_metrics(tmp_path / name)] for name in "ab")
    assert losses[0] == again[0]
    assert losses == pytest.approx(again, rel=1e-3)
