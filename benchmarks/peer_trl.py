"""TRL's `GRPOTrainer`, set up as a run of headrace is: the same batches, adapters, optimizer and schedule."""

import contextlib
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tokenizers
import torch
import transformers

from benchmarks.rows import adapter_targets
from headrace import Options
from headrace.train.build import build_config
from headrace.train.lr_schedule import warmup_steps


def decoding_model(config: Mapping[str, Any], experts: str, is_static: bool) -> Any:
    """transformers' model with random weights, which keeps that implementation of the experts as it decodes."""
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16, experts_implementation=experts
        )
    # Some releases decode with `batched_mm` whatever they are told, which copies an expert for each token.
    model._optimize_model_for_decode = contextlib.nullcontext
    torch.backends.cuda.enable_cudnn_sdp(is_static)  # cuDNN would build a plan for each length of a growing cache.
    return model


def word_tokenizer(vocab_size: int) -> Any:
    """A tokenizer for random ids, which TRL takes only as text. The word `t7` is id 7, and id 0 is the EOS token."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"t{n}": n for n in range(vocab_size)}, "t0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="t0", pad_token="t0")


def _adapters(options: Options, on_experts: bool) -> Any:
    import peft

    run_config = build_config(Options(model=options.model, lora_rank=options.lora_rank, device="cpu"))
    lora = run_config.model.lora
    assert lora is not None
    settings: dict[str, Any] = {"r": lora.rank, "lora_alpha": lora.alpha, **adapter_targets(run_config)}
    if not on_experts:
        del settings["target_parameters"]
    return peft.LoraConfig(**settings)


def train_grpo(
    model: Any,
    tokenizer: Any,
    records: Sequence[Mapping[str, Any]],
    reward: Callable[..., list[float]],
    options: Options,
    adapts_experts: bool = True,
    **changes: Any,
) -> Any:
    """Trains as `options` say, and returns the model. `changes` are fields of `GRPOConfig`."""
    import datasets
    import trl

    assert options.max_steps and options.prompts_per_step and options.num_generations
    answers = options.prompts_per_step * options.num_generations
    at_once = min(changes.pop("per_device_train_batch_size", answers), answers)
    settings = trl.GRPOConfig(
        options.output_dir,
        max_steps=options.max_steps,
        num_generations=options.num_generations,
        max_completion_length=options.max_new_tokens,
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=answers // at_once,
        gradient_checkpointing=False,
        router_aux_loss_coef=0,
        learning_rate=options.learning_rate,
        lr_scheduler_type=options.lr_scheduler,
        warmup_steps=warmup_steps(options, options.max_steps),
        adam_beta2=options.adam_beta2,
        seed=options.seed,
        use_cpu=model.device.type == "cpu",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **changes,
    )
    with contextlib.redirect_stdout(io.StringIO()):
        trainer = trl.GRPOTrainer(
            model,
            reward,
            settings,
            train_dataset=datasets.Dataset.from_list(list(records)),
            processing_class=tokenizer,
            peft_config=_adapters(options, adapts_experts) if options.lora_rank else None,
        )
        trainer.train()
    return trainer.model
