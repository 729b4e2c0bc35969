"""`python -m benchmarks.rates MODEL TRAIN TEST RUN...`: final/'s held-out loss after a short run, by learning rate.

A RUN is `KIND:RATE:WARMUP_STEPS`, where the kind is `full`, `lora`, or `nvfp4`: LoRA on 4-bit experts.
Each run takes 25 steps of one sequence of 256 tokens, much as the defaults would on a small data set.
Full runs keep their optimizer state in bf16, so that a model of a billion weights fits in 12 GB.
"""

import argparse
import contextlib
import io
import tempfile

from headrace import Options, evaluate, fit


def held_out_loss(model: str, train: str, test: str, run: str) -> float:
    kind, rate, warmup = run.split(":")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        options = Options(
            model=model,
            data=(train,),
            output_dir=folder,
            seq_len=256,
            global_batch_size=1,
            max_steps=25,
            learning_rate=float(rate),
            warmup_steps=int(warmup),
            lora_rank={"full": None, "lora": 8, "nvfp4": 8}[kind],
            weight_format="nvfp4" if kind == "nvfp4" else "native",
            optimizer_state="bf16" if kind == "full" else "fp32",
        )
        return evaluate(Options(model=str(fit(options).model), data=(test,), seq_len=256)).loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "train", "test"):
        parser.add_argument(name)
    parser.add_argument("runs", nargs="+")
    arguments = parser.parse_args()
    for run in arguments.runs:
        print(f"{run} {held_out_loss(arguments.model, arguments.train, arguments.test, run):.4f}", flush=True)


if __name__ == "__main__":
    main()
