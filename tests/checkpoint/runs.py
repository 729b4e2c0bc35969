"""Short runs that save checkpoints, on one rank or several."""

import torch

from headrace.config import Options
from headrace.train.run import run_training
from tests.oracle import load_tensors
from tests.ranks import on_ranks
from tests.tiny import documents, read_metrics, write_jsonl

EXAMPLES = documents([30, 28, 26, 25, 20, 19, 18, 12, 6, 4, 2] + [32] * 4)  # Eleven rows: three steps an epoch.


def options_for(model, root, **options):
    data = root / "data.jsonl"
    if not data.exists():
        write_jsonl(data, EXAMPLES)
    return {
        **{
            "model": str(model),
            "data": str(data),
            "output_dir": str(root / "run"),
            "device": "cpu",
            "dtype": "float32",
        },
        **{"seq_len": 32, "global_batch_size": 4, "max_steps": 8, "save_steps": 4, "lr_scheduler": "constant"},
        **{"warmup_steps": 6, "learning_rate": 3e-3, "adam_epsilon": 1e-4, "aux_loss_coef": 0.1, **options},
    }


def train_on(world, options):
    run_training(Options(**options))


def train(options, ranks=1):
    train_on(None, options) if ranks == 1 else on_ranks(ranks, train_on, options)


def same_tensors(a, b):
    a, b = load_tensors(a), load_tensors(b)
    return bool(a) and a.keys() == b.keys() and all(a[x].dtype == b[x].dtype and torch.equal(a[x], b[x]) for x in a)


def history(folder):
    return [[x[key] for key in ("step", "loss", "grad_norm", "lr", "tokens")] for x in read_metrics(folder)]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
