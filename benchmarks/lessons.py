"""`python -m benchmarks.lessons`: whether DPO and distillation teach a real model what they should. A CPU is enough.

`dpo MODEL` prefers a word in capitals where the prompt says to shout it, and in small letters where to whisper it.
So a model that ignores the prompt is at chance. transformers scores final/ on held-out pairs, which have other words.

`distill STUDENT TEACHER TRAIN TEST` trains the student twice, for the same steps: with SFT, and by distillation.
transformers then gives each student's KL from the teacher, over the whole vocabulary, on the held-out answers.
"""

import argparse
import contextlib
import io
import tempfile
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.rows import load_rows
from benchmarks.scoring import load_fp32, reward_margins
from headrace import Options, Result, fit
from headrace.data import IGNORE

_WORDS = """apple river stone cloud tiger bread chair green table music paper light water horse night plant sugar train
glass mouse house dream field heart metal ocean piano queen radio sheep smile snake storm tower truck voice whale wheel
beach brush candy clock dance eagle flame fruit grape honey juice knife lemon money nurse onion pearl robot salad shirt
spoon steam""".split()  # noqa: SIM905
_HELD_OUT = 20  # words


def _quietly(**options: Any) -> Result:
    with contextlib.redirect_stdout(io.StringIO()):
        return fit(Options(lora_rank=8, dtype="float32", share_prefixes=False, **options))


def make_pairs(words: list[str]) -> list[dict[str, str]]:
    loud, quiet = (str.upper, str.lower), (str.lower, str.upper)
    return [
        {"system": "Obey.", "prompt": f"{verb} the word {word}", "chosen": chosen(word), "rejected": rejected(word)}
        for word in words
        for verb, (chosen, rejected) in {"Shout": loud, "Yell": loud, "Whisper": quiet, "Murmur": quiet}.items()
    ]


TRAINING_PAIRS = make_pairs(_WORDS[_HELD_OUT:])
HELD_OUT_PAIRS = make_pairs(_WORDS[:_HELD_OUT])


def dpo(model: str, folder: str, learning_rate: float | None, epochs: float) -> None:
    settings = {"objective": "dpo", "learning_rate": learning_rate, "epochs": epochs}
    result = _quietly(model=model, output_dir=folder, data=TRAINING_PAIRS, **settings)
    tokenizer = AutoTokenizer.from_pretrained(model)
    before, after = (reward_margins(load_fp32(x), tokenizer, HELD_OUT_PAIRS) for x in (model, str(result.model)))
    margins = after - before
    loss = -torch.nn.functional.logsigmoid(margins).mean()
    print(f"{result.metrics['step']} steps: held-out loss {loss:.3f}, accuracy {(margins > 0).double().mean():.1%}")


@torch.no_grad()
def _divergence(student: str, teacher: Any, test: str) -> float:
    model = load_fp32(student)
    rows = load_rows([test], Options(), model.config.vocab_size, lambda: AutoTokenizer.from_pretrained(student))
    terms = []
    for document in rows.documents:
        ids, scored = torch.tensor(document.input_ids)[None].long(), torch.tensor(document.labels[1:] != IGNORE)
        theirs, own = (x(ids).logits[0, :-1][scored].log_softmax(-1) for x in (teacher, model))
        terms.append((theirs.exp() * (theirs - own)).sum(-1))
    return torch.cat(terms).mean().item()


def distill(student: str, teacher: str, train: str, test: str, folder: str) -> None:
    shared = {"model": student, "data": train, "seq_len": 512, "global_batch_size": 1, "max_steps": 25}
    models = {
        "before": student,
        "plain tuning": _quietly(output_dir=f"{folder}/plain", **shared).model,
        "distillation": _quietly(output_dir=f"{folder}/taught", objective="distill", teacher=teacher, **shared).model,
    }
    reference = load_fp32(teacher)
    for name, model in models.items():
        print(f"{name}: KL {_divergence(str(model), reference, test):.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    lessons = parser.add_subparsers(dest="lesson", required=True)
    preferring, distilling = lessons.add_parser("dpo"), lessons.add_parser("distill")
    preferring.add_argument("model")
    preferring.add_argument("--learning-rate", type=float)
    preferring.add_argument("--epochs", type=float, default=1)
    for name in ("student", "teacher", "train", "test"):
        distilling.add_argument(name)
    given = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as folder:
        (dpo if given.pop("lesson") == "dpo" else distill)(folder=folder, **given)


if __name__ == "__main__":
    main()
