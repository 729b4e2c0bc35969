"""Checks that wait for a command, since a run file, a flag or a checkpoint may still complete the options."""

import dataclasses
import math

from headrace.config.options import Options
from headrace.config.parse import flag
from headrace.errors import UserError

_MOST_ROWS_ON_A_RANK = 4096  # in a step. Each micro-batch is a part of the plan, and of the graph.
_OF_AN_OBJECTIVE = {"z_loss_coef": "sft", "dpo_beta": "dpo", "teacher": "distill", "teacher_top_k": "distill"}
_NOT_IN_RL = {
    "early_update": "it sums the gradients of several passes",
    "lora_dropout": "it trains the policy that sampled",
    "token_budget": "its tokens are not known in advance",
    "examples_per_row": "its steps are sized by --prompts-per-step",
    **dict.fromkeys(("aux_loss_coef", "mtp_loss_weight"), "it has no loss beside the policy's"),
    **dict.fromkeys(("data_weights", "data_shares", "data_samples"), "it takes each prompt once in an epoch"),
    **dict.fromkeys(("data_fields", "eval_fields"), "it reads all files alike"),
}
OF_SCHEDULES = {"min_lr_ratio": ("cosine", "linear", "wsd"), "decay_ratio": ("wsd",)}
_ONE_FOR_EACH = dict.fromkeys(("data_weights", "data_shares", "data_samples", "data_fields"), "data")
_ONE_FOR_EACH |= {"eval_fields": "eval_data"}


def require(options: Options, *names: str) -> None:
    missing = [flag(name) for name in names if not getattr(options, name)]
    if missing:
        raise UserError(f"Missing {' and '.join(missing)}. Give a flag, or a key in a YAML file.")


def check_complete(options: Options, training: bool) -> None:
    """Refuses options that are not enough to train with, or to evaluate with."""
    has_default_model = training and options.init_from
    require(options, *([] if has_default_model else ["model"]), "data", *(["output_dir"] if training else []))
    check_lists(options)
    if training:
        check_batch(options)


def check_objective(options: Options) -> None:
    """Refuses another objective's options."""
    of_rl = {x.name: "grpo" for x in dataclasses.fields(options) if x.metadata["group"] == "RL"}
    for name, objective in (_OF_AN_OBJECTIVE | of_rl).items():
        if options.objective != objective and getattr(options, name) != getattr(Options, name):
            raise UserError(f"{flag(name)} is for --objective {objective}. Give that as well, or leave it out.")
    if options.objective == "distill" and not options.teacher:
        raise UserError("--objective distill needs a model to learn from. Give it as --teacher.")
    if options.objective == "dpo" and options.mtp_loss_weight:
        raise UserError("--mtp-loss-weight would learn the rejected answers too. Leave it out of a DPO run.")
    for name, reason in _NOT_IN_RL.items():
        if options.objective == "grpo" and getattr(options, name):
            raise UserError(f"--objective grpo cannot have {flag(name)}: {reason}. Leave it out.")


def check_rewards(options: Options) -> None:
    """Refuses an RL run that has nothing to score its answers with."""
    if not (options.reward or options.environment):
        again = " A resume needs it again, since a checkpoint names no code." if options.resume else ""
        raise UserError(f"--objective grpo needs a reward function. Give it as --reward FILE.py:NAME.{again}")
    if options.reward_weights and len(options.reward_weights) != len(options.reward):
        raise UserError(
            f"--reward-weights has {len(options.reward_weights)} for {len(options.reward)} rewards. Give one for each."
        )
    for name in ("max_turns", "tool_timeout"):
        if not options.environment and getattr(options, name) != getattr(Options, name):
            raise UserError(f"{flag(name)} is for an --environment. Give that as well, or leave it out.")


def check_schedule(options: Options) -> None:
    """Refuses another schedule's options."""
    for name, schedules in OF_SCHEDULES.items():
        if options.lr_scheduler not in schedules and getattr(options, name) != getattr(Options, name):
            raise UserError(
                f"{flag(name)} shapes the decay of --lr-scheduler {' or '.join(schedules)}, and this run's is "
                f"{options.lr_scheduler}. Change the schedule, or leave it out."
            )


def check_lists(options: Options) -> None:
    """Refuses lists that do not match the data."""
    for name, data in _ONE_FOR_EACH.items():
        given = len(getattr(options, name))
        entries = len(getattr(options, data))
        if given and given != entries:
            raise UserError(
                f"{flag(name)} needs one value for each entry of {flag(data)}, and has {given} for {entries}. "
                "A folder or a quoted pattern is one entry."
            )


def check_batch(options: Options) -> None:
    """Refuses a global batch that is too large, or that the micro-batches and ranks do not divide."""
    rows = options.batch_sequences
    micro = options.micro_batch_size or 1
    ranks = options.dp_size
    if rows > _MOST_ROWS_ON_A_RANK * ranks:
        raise UserError(
            f"--global-batch-size {rows} counts rows, not tokens, and a rank takes at most "
            f"{_MOST_ROWS_ON_A_RANK:,} in a step. Give a smaller one, or leave it out."
        )
    if rows % (micro * ranks):
        on_ranks = (
            f" on each of {ranks} {'groups of --cp ranks' if (options.cp or 1) > 1 else 'ranks'}" if ranks > 1 else ""
        )
        smaller = "" if rows % ranks else f", or a micro-batch size such as {math.gcd(rows // ranks, micro)}"
        raise UserError(
            f"--micro-batch-size {micro}{on_ranks} does not divide --global-batch-size {rows}. "
            f"Choose a global batch size such as {rows + -rows % (micro * ranks)}{smaller}."
        )
