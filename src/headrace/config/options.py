"""The typed options: one set of names for flags, YAML and Python."""

import dataclasses
import datetime
import enum
import re
from dataclasses import dataclass
from typing import Any, Literal, Self

import yaml

from headrace.config.parse import Code, DataEntries, LargeCount, check_bounds, check_url, convert, flag, parse_fields
from headrace.errors import UserError

State = Literal["fp32", "bf16", "8bit"]
LORA_TARGETS = ("attention", "experts", "mlp", "head")
FREEZABLE = ("router", "experts", "attention", "mlp", "embedding", "head")
LAYER_RANGE = re.compile(r"layers:([0-9]{1,6})(?:-([0-9]{1,6}))?")


class OnResume(enum.Enum):
    """The way in which a resumed run treats an option."""

    FIXED = "It takes the checkpoint's value, and another is refused."
    KEPT = "It takes the checkpoint's value, unless it is given."
    FREE = "It belongs to one start, or to one machine."


FIXED, KEPT, FREE = OnResume
USUAL_SEQ_LEN = 2048


def _option(group: str, on_resume: OnResume, default: Any, text: str, **bounds: float) -> Any:
    """A field of `Options`. `bounds` may hold `least` and `most` (inclusive), `above` and `below` (exclusive)."""
    return dataclasses.field(default=default, metadata={"group": group, "resume": on_resume, "help": text, **bounds})


def _bytes_of(text: str | None) -> int | None:
    size = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([kmgt])(ib|b|)", (text or "").lower())
    if not size:
        return None
    return int(float(size[1]) * (1000 if size[3] == "b" else 1024) ** ("kmgt".index(size[2]) + 1))


@dataclass(frozen=True, kw_only=True)
class Options:
    """Everything that describes a run. `None` marks a value that is worked out from the model, data or machine."""

    model: str = _option("Model", FREE, "", "a hub id, a model folder, or a bare config.json for random weights")
    tokenizer: str | None = _option("Model", FREE, None, "a hub id or folder with the tokenizer (default: the model's)")
    revision: str | None = _option(
        "Model", KEPT, None, "the branch, tag or commit of a --model on the hub (default: main)"
    )
    adapter: str | None = _option(
        "Model", FREE, None, "a LoRA adapter for the model, to evaluate or to continue training"
    )
    dtype: Literal["bfloat16", "float32"] = _option("Model", FIXED, "bfloat16", "precision of weights and activations")
    weight_format: Literal["native", "plain", "mxfp8", "nvfp4"] = _option(
        "Model",
        FIXED,
        "native",
        "hold the layers' weights plain or quantised; native keeps frozen weights in the model's own format",
    )
    matmul: Literal["bf16", "fp8", "mxfp8"] = _option(
        "Model",
        FIXED,
        "bf16",
        "precision of the layers' GEMMs: bf16 uses --dtype, fp8 has row-wise scales, and mxfp8 has block scales",
    )
    device: Literal["cuda", "cpu"] | None = _option(
        "Model", FREE, None, "where to run (default: cuda if there is a GPU)"
    )
    seed: int = _option(
        "Model", FIXED, 0, "seeds random weights, packing, data order and rounding", least=0, below=2**63
    )

    data: DataEntries = _option("Data", FREE, (), "files, folders, patterns, Megatron .bin corpora or a hub data set")
    data_weights: tuple[float, ...] = _option(
        "Data", KEPT, (), "one for each --data: how often an epoch repeats it (default: 1)", above=0, most=10_000
    )
    data_shares: tuple[float, ...] = _option(
        "Data",
        KEPT,
        (),
        "one for each --data: its share of the tokens, in place of --data-weights",
        least=1e-12,
        most=1e18,
    )
    data_samples: tuple[int | Literal["all"], ...] = _option(
        "Data", KEPT, (), "one for each --data: how many of its examples to take, or all", least=1
    )
    data_fields: tuple[str, ...] = _option(
        "Data", KEPT, (), "one for each --data: its text field, its pair of fields as PROMPT:RESPONSE, or auto"
    )
    seq_len: int | None = _option(
        "Data", FIXED, None, "tokens in a packed sequence (default: 2048, fitted to the data)", least=2
    )
    examples_per_row: int | None = _option(
        "Data",
        FIXED,
        None,
        "the most examples in a packed sequence (default: all that fit, unless the data is small)",
        least=1,
    )
    share_prefixes: bool | None = _option(
        "Data", FIXED, None, "compute a prefix that examples share once (default: on; --no-share-prefixes turns it off)"
    )
    micro_batch_size: int | None = _option(
        "Data", FREE, None, "sequences in one forward pass of a rank (default: the fastest that fits)", least=1
    )
    prompt_field: str | None = _option("Data", KEPT, None, "the field that holds the prompt of a pair")
    response_field: str | None = _option("Data", KEPT, None, "the field that holds the response of a pair")
    text_field: str | None = _option("Data", KEPT, None, "the field that holds plain text")
    chat_template: str | None = _option(
        "Data", FREE, None, "a .jinja file, or a model whose template to use (default: the tokenizer's)"
    )
    chat_template_kwargs: dict[str, Any] | None = _option(
        "Data", KEPT, None, "the chat template's variables, as a JSON object; a record's own values win"
    )
    ignore_fields: tuple[str, ...] = _option("Data", KEPT, (), "fields to drop from every record")
    skip_invalid: bool = _option("Data", KEPT, False, "skip and list invalid records, instead of stopping")
    max_image_tokens: int | None = _option(
        "Data", KEPT, None, "scale larger images down to this many tokens (default: the model's own limit)", least=1
    )
    data_cache: str | None = _option("Data", FREE, None, "the folder for tokenised data (default: ~/.cache/headrace)")
    template_date: datetime.date | None = _option(
        "Data", KEPT, None, "the date that chat templates print (default: today)"
    )

    global_batch_size: int | None = _option(
        "Training",
        FIXED,
        None,
        "sequences in one optimizer step (default: --max-batch-size, or fewer for small data)",
        least=1,
    )
    max_batch_size: int = _option("Training", FREE, 8, "the default --global-batch-size for large data", least=1)
    max_steps: int | None = _option(
        "Training", KEPT, None, "steps to train, over as many epochs as that takes", least=1
    )
    epochs: float | None = _option("Training", KEPT, None, "passes over the data (default: 1)", above=0)
    token_budget: LargeCount | None = _option(
        "Training", KEPT, None, "tokens to train on, such as 300M or 2.5e9, without padding", least=1, most=10**18
    )
    eval_data: DataEntries = _option("Training", FREE, (), "held-out files, evaluated before and after training")
    eval_fields: tuple[str, ...] = _option("Training", KEPT, (), "one for each --eval-data, as in --data-fields")
    eval_split: float | None = _option(
        "Training", KEPT, None, "hold this fraction of --data out, in place of --eval-data", above=0, below=1
    )
    eval_steps: int | None = _option("Training", KEPT, None, "also evaluate after every so many steps", least=1)
    aux_loss_coef: float | None = _option(
        "Training",
        FIXED,
        None,
        "weight of the load-balancing loss (default: the config's if it is bare or sets output_router_logits, else 0)",
        least=0,
    )
    router_bias_rate: float = _option(
        "Training", FIXED, 0.0, "after each step, move each expert's router bias this far toward an even load", least=0
    )
    mtp_loss_weight: float = _option("Training", FIXED, 0.0, "weight of the multi-token prediction (MTP) loss", least=0)
    z_loss_coef: float = _option(
        "Training", FIXED, 0.0, "weight of the z-loss, the squared log-sum-exp of the head's logits", least=0
    )
    freeze: tuple[str, ...] = _option("Training", FIXED, (), f"what not to train: {', '.join(FREEZABLE)}, layers:A-B")

    objective: Literal["sft", "dpo", "distill", "grpo"] = _option(
        "Objective", FIXED, "sft", "supervised fine-tuning, DPO on pairs, distillation from a --teacher, or RL by GRPO"
    )
    dpo_beta: float = _option(
        "Objective", FIXED, 0.1, "DPO's beta; a larger value stays closer to the reference model", above=0
    )
    teacher: str | None = _option("Objective", FREE, None, "a hub id or folder with the teacher model for distillation")
    teacher_top_k: int = _option(
        "Objective", FIXED, 32, "how many of the teacher's top tokens to distil at each position", least=1, most=256
    )

    # Options that name code are FREE, so that no checkpoint ever supplies them.
    reward: tuple[Code, ...] = _option("RL", FREE, (), "reward functions, each as FILE.py:NAME or MODULE:NAME")
    reward_weights: tuple[float, ...] = _option("RL", KEPT, (), "one for each --reward: its weight (default: 1)")
    environment: Code | None = _option(
        "RL", FREE, None, "a class with `reset`, tools as methods and `get_reward`, as FILE.py:CLASS or MODULE:CLASS"
    )
    max_turns: int = _option("RL", FIXED, 10, "the most turns of the model in an --environment", least=1)
    tool_timeout: float = _option("RL", KEPT, 60.0, "seconds after which a tool call fails", above=0, most=1e6)
    prompts_per_step: int = _option("RL", FIXED, 8, "prompts in one step", least=1)
    num_generations: int = _option("RL", FIXED, 8, "answers to each prompt, which are compared as a group", least=2)
    max_new_tokens: int = _option("RL", FIXED, 512, "the most tokens in an answer", least=1)
    temperature: float = _option("RL", FIXED, 1.0, "the sampling temperature", least=1e-6, most=1e6)
    top_p: float = _option("RL", FIXED, 1.0, "sample from the likeliest tokens of this total mass", above=0, most=1)
    top_k: int = _option("RL", FIXED, 0, "sample from so many of the likeliest tokens; 0 keeps all", least=0)
    rl_loss: Literal["dapo", "dr_grpo", "gspo", "cispo"] = _option("RL", FIXED, "dapo", "the policy loss")
    kl_coef: float = _option("RL", FIXED, 0.0, "weight of the KL divergence to the starting model", least=0)
    updates_per_rollout: int = _option("RL", FIXED, 1, "optimizer updates on each step's answers", least=1)
    sampler_url: str | None = _option("RL", FREE, None, "a vLLM or SGLang server that draws the answers")

    optimizer: Literal["adamw", "muon"] = _option(
        "Optimizer", FIXED, "adamw", "muon orthogonalises the updates of the layers' matrices; the rest keeps AdamW"
    )
    learning_rate: float | None = _option(
        "Optimizer",
        FIXED,
        None,
        "the peak learning rate (default: 1e-5, or 3e-4 with LoRA; a tenth for DPO; 3e-4 for random weights)",
        least=0,
    )
    lr_scheduler: Literal["constant", "cosine", "linear", "wsd"] = _option(
        "Optimizer", FIXED, "cosine", "the learning rate schedule"
    )
    min_lr_ratio: float = _option(
        "Optimizer", FIXED, 0.0, "the share of its peak to which the learning rate decays", least=0, most=1
    )
    decay_ratio: float = _option(
        "Optimizer", FIXED, 0.2, "the share of the steps after warm-up over which wsd decays", above=0, most=1
    )
    warmup_ratio: float = _option(
        "Optimizer", KEPT, 0.1, "the share of the steps over which the learning rate rises to its peak", least=0, most=1
    )
    warmup_steps: int | None = _option(
        "Optimizer", FIXED, None, "the number of warm-up steps; overrides --warmup-ratio", least=0
    )
    weight_decay: float = _option(
        "Optimizer", FIXED, 0.0, "decoupled weight decay; norms and biases are exempt", least=0
    )
    max_grad_norm: float = _option(
        "Optimizer", FIXED, 1.0, "clip gradients to this norm; 0 turns clipping off", least=0
    )
    adam_beta1: float = _option("Optimizer", FIXED, 0.9, "decay of AdamW's first moment", least=0, below=1)
    adam_beta2: float = _option("Optimizer", FIXED, 0.95, "decay of AdamW's second moment", least=0, below=1)
    adam_epsilon: float = _option("Optimizer", FIXED, 1e-8, "AdamW's epsilon", least=1e-30)
    optimizer_state: State = _option(
        "Optimizer", FIXED, "fp32", "precision of the moments and of gradient accumulation"
    )
    early_update: bool = _option(
        "Optimizer",
        FIXED,
        False,
        "run the optimizer in the backward pass, and store no gradients; needs --max-grad-norm 0",
    )

    lora_rank: int | None = _option(
        "Adapters", FIXED, None, "freeze the model, and train LoRA adapters of this rank", least=1
    )
    lora_alpha: float | None = _option(
        "Adapters", FIXED, None, "adapters are scaled by alpha / rank (default: twice the rank)", above=0
    )
    lora_targets: tuple[str, ...] = _option(
        "Adapters",
        FIXED,
        (),
        f"what gets adapters: {', '.join(LORA_TARGETS)} (default: attention, and experts or a dense model's mlp)",
    )
    lora_dropout: float = _option(
        "Adapters", FIXED, 0.0, "dropout on the adapters' inputs, except the experts'", least=0, below=1
    )
    train_tokens: tuple[str, ...] = _option(
        "Adapters",
        FIXED,
        (),
        "tokens or ids whose embedding and head rows to train, or none (default: auto, the data's special tokens)",
    )

    nproc: int | None = _option(
        "Placement", FREE, None, "ranks to start on this machine (default: 1, or torchrun's)", least=1
    )
    gtp: int | None = _option(
        "Placement",
        FREE,
        None,
        "generalized tensor parallelism (GTP): ranks that dense weights are sharded over, like FSDP",
        least=1,
    )
    ep: int | None = _option(
        "Placement", FREE, None, "expert parallelism: ranks that the experts are split over", least=1
    )
    egtp: int | None = _option(
        "Placement",
        FREE,
        None,
        "expert generalized tensor parallelism (EGTP): ranks that each group of experts is sharded over",
        least=1,
    )
    cp: int | None = _option(
        "Placement", FREE, None, "context parallelism: ranks that each sequence is split over (default: 1)", least=1
    )
    exchange: Literal["collective", "peer", "deepep"] = _option(
        "Placement", FREE, "collective", "the token dispatcher: all-to-all, writes into the peers' memory, or DeepEP"
    )
    offload: bool | None = _option(
        "Placement",
        FREE,
        None,
        "offload to host memory as much as possible, or what exceeds --gpu-memory (default: what does not fit)",
    )
    gpu_memory: str | None = _option(
        "Placement", FREE, None, "the most memory to use on each GPU, such as 24GiB (default: what is free)"
    )
    host_memory: str | None = _option(
        "Placement", FREE, None, "the host memory that the job has on each node, such as 128GiB (default: what is free)"
    )

    cuda_graph: Literal["full", "local", "off"] | None = _option(
        "Execution", FREE, None, "one CUDA graph for the step, one for each stage, or none (default: full on a GPU)"
    )
    recompute: bool | None = _option(
        "Execution",
        FREE,
        None,
        "activation checkpointing for all layers (default: only for as many as memory requires)",
    )
    deterministic: bool = _option("Execution", FREE, False, "make runs bitwise reproducible, with slower attention")

    output_dir: str = _option("Saving", FREE, "", "the folder for run.yaml, metrics.jsonl, checkpoints and final/")
    save_steps: int | None = _option(
        "Saving", KEPT, None, "save a checkpoint after every so many steps, and after the last", least=1
    )
    save_total_limit: int | None = _option("Saving", KEPT, None, "checkpoints to keep (default: all)", least=1)
    keep_best: bool = _option(
        "Saving",
        FIXED,
        False,
        "keep the checkpoint with the best eval loss or reward, and export it, not the last step",
    )
    resume: bool = _option(
        "Saving", FREE, False, "continue from the newest checkpoint, or start afresh if there is none"
    )
    init_from: str | None = _option(
        "Saving", FREE, None, "start a new run from this checkpoint's weights and optimizer state"
    )
    no_export: bool = _option(
        "Saving", FREE, False, "write no final/, and skip the disk check for it; adapter/ is still written"
    )
    tensorboard: bool = _option("Saving", FREE, False, "also log to TensorBoard, in the output folder")
    wandb_project: str | None = _option("Saving", FREE, None, "also log to this Weights & Biases project")

    def __new__(cls, **values: Any) -> Self:
        options = super().__new__(cls)
        object.__setattr__(options, "_named", frozenset(values))
        return options

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = convert(field, getattr(self, field.name))
            check_bounds(field, value)
            object.__setattr__(self, field.name, value)
        lengths = [flag(name) for name in ("max_steps", "epochs", "token_budget") if getattr(self, name) is not None]
        if lengths[1:]:
            raise UserError(f"{lengths[0]} and {lengths[1]} both set the length of the run. Give one of them.")
        if self.data_weights and self.data_shares:
            raise UserError("--data-weights and --data-shares both say how to mix the data. Give one of them.")
        if self.eval_split and self.eval_data:
            raise UserError("--eval-split and --eval-data both say what is held out. Give one of them.")
        if self.eval_steps is not None and not (self.eval_data or self.eval_split):
            raise UserError("--eval-steps has nothing to evaluate. Give --eval-data or --eval-split as well.")
        if (self.prompt_field is None) != (self.response_field is None):
            raise UserError("--prompt-field and --response-field name the two halves of a pair. Give both.")
        if self.text_field is not None and self.prompt_field is not None:
            raise UserError("--text-field and --prompt-field ask for different forms of data. Give one of them.")
        if self.sampler_url is not None:
            check_url("sampler_url", self.sampler_url)
        for name in ("data_fields", "eval_fields"):
            for fields in getattr(self, name):
                parse_fields(name, fields)
        for name in ("gpu_memory", "host_memory"):
            size = getattr(self, name)
            if size is not None and not _bytes_of(size):
                raise UserError(f"{flag(name)} cannot be {size!r}. Give a size with its unit, such as 24GiB.")
        self._check_what_is_trained()
        if self.early_update and self.max_grad_norm:
            raise UserError(
                "--early-update changes weights before the gradient's norm is known, so it cannot clip. "
                "Give --max-grad-norm 0 as well."
            )

    def _check_what_is_trained(self) -> None:
        for name in ("lora_alpha", "lora_targets", "lora_dropout", "train_tokens"):
            if getattr(self, name) not in (None, (), 0, ("none",)) and not self.adapts:
                raise UserError(f"{flag(name)} is for adapters, and this run has none. Give --lora-rank as well.")
        if self.freeze and self.adapts:
            raise UserError("--freeze is for whole weights, and LoRA freezes them all. Choose with --lora-targets.")
        if self.optimizer == "muon" and self.adapts:
            raise UserError("--optimizer muon is for whole weights, and LoRA freezes them all. Leave it out.")
        unknown = [word for word in self.lora_targets if word not in LORA_TARGETS]
        if unknown:
            raise UserError(f"--lora-targets cannot be {unknown[0]!r}. Choose from {', '.join(LORA_TARGETS)}.")
        unknown = [word for word in self.freeze if word not in FREEZABLE and not LAYER_RANGE.fullmatch(word)]
        if unknown:
            raise UserError(f"--freeze cannot be {unknown[0]!r}. Choose from {', '.join(FREEZABLE)}, layers:A-B.")
        if self.train_tokens[1:] and {"auto", "none"}.intersection(self.train_tokens):
            raise UserError("--train-tokens takes auto, none, or a list of tokens. Give one of the three.")

    @property
    def given(self) -> dict[str, Any]:
        """The options that the caller set, also where that is the default."""
        values = {name: getattr(self, name) for name in vars(self)["_named"]}
        return {name: value for name, value in values.items() if value not in (None, ())}

    @property
    def adapts(self) -> bool:
        """Whether the run has adapters. A stored one brings its rank."""
        return bool(self.lora_rank or self.adapter)

    @property
    def sequence_length(self) -> int:
        """`seq_len`, which the data decides if it is not given. Without data it is the usual one."""
        return self.seq_len or USUAL_SEQ_LEN

    @property
    def axes(self) -> tuple[int | None, int | None, int | None, int | None, str]:
        return self.gtp, self.ep, self.egtp, self.cp, self.exchange

    @property
    def mesh_is_open(self) -> bool:
        return (self.gtp, self.ep, self.egtp) == (None, None, None)

    @property
    def dp_size(self) -> int:
        """The data-parallel size: the groups of ranks that each have sequences of their own."""
        return max((self.nproc or 1) // (self.cp or 1), 1)

    @property
    def batch_unit(self) -> int:
        """The number of sequences of which every global batch is a multiple."""
        return (self.micro_batch_size or 1) * self.dp_size

    @property
    def batch_sequences(self) -> int:
        """`global_batch_size`, which the data decides if it is not given. Without data it is that of large data."""
        return self.global_batch_size or self.max_batch_size + -self.max_batch_size % self.batch_unit

    @property
    def step_rows(self) -> int:
        """The rows that a step takes from the data: sequences, or in RL prompts."""
        return self.prompts_per_step if self.objective == "grpo" else self.batch_sequences

    @property
    def gpu_memory_bytes(self) -> int | None:
        return _bytes_of(self.gpu_memory)

    @property
    def host_memory_bytes(self) -> int | None:
        return _bytes_of(self.host_memory)

    def to_yaml(self, only_given: bool = False) -> str:
        values = self.given if only_given else dataclasses.asdict(self)
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def options_that_are(on_resume: OnResume) -> list[str]:
    return [field.name for field in dataclasses.fields(Options) if field.metadata["resume"] is on_resume]
