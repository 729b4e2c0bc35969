"""Sets up a run, from its options to its loaded weights. `train`, `eval`, the teacher and `Session` share it.

    open_run         options      -> ModelSource, PlanRequest   reads the config, and measures the machine
    load_data        those        -> RunData                    tokenises and packs
    resolve_config   all three    -> RunConfig                  plans, and fills in the last defaults
    replan           RunConfig    -> RunConfig                  fetches the weights' files, and plans again if need be
    load_state       RunConfig    -> TrainState                 loads this rank's shards

Each step refuses what it can, so that a mistake shows before the next, slower one. All ranks make the same calls.
"""

import datetime
import glob
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from headrace.checkpoint.formats.manifest import Manifest
from headrace.checkpoint.read.load import orient_experts, stored_formats
from headrace.checkpoint.read.source import Source
from headrace.config import USUAL_SEQ_LEN, Options
from headrace.config.checks import check_batch, check_objective, check_schedule
from headrace.data import Rows
from headrace.data.blend import Blend, open_data
from headrace.data.chat.template import find_template
from headrace.data.environment_prompts import EnvironmentPromptReader, Tools
from headrace.data.in_memory import store_records
from headrace.data.prompt_rows import PromptRows, read_prompts, with_rl_shape
from headrace.data.prompts import PromptReader
from headrace.data.read.sources import is_pattern, is_prefix
from headrace.data.shape import Shape, choose_shape, count_steps
from headrace.engine.state import TrainState
from headrace.engine.tower import VisionTower
from headrace.errors import UserError
from headrace.model.families.quantization import announced_formats, refuse_quantization
from headrace.model.from_options import default_aux_loss_coef, objective_of, sharing_of
from headrace.model.spec import Spec
from headrace.planner.advice import explain_no_fit, smallest_strategy
from headrace.planner.machine import connect_ranks, this_machine
from headrace.planner.mesh_search import fastest_mesh
from headrace.planner.request import PlanRequest
from headrace.planner.search import can_fit, search
from headrace.planner.strategy import Strategy
from headrace.runtime.device import choose_device
from headrace.runtime.distributed.context import DistContext
from headrace.runtime.moe.build import check_deepep, check_exchange
from headrace.runtime.parallelize import check_context_parallel
from headrace.runtime.storage import Storage
from headrace.schedule.mesh import Mesh, choose_mesh
from headrace.train.fingerprint import check_ranks_agree
from headrace.train.logs.display import Display
from headrace.train.lr_schedule import peak_rate, warmup_steps
from headrace.train.model_source import ModelSource, SourceWeights, image_reader, open_model
from headrace.train.overview import show_overview
from headrace.train.run_config import RunConfig, RunData
from headrace.train.sampling import context_length
from headrace.train.token_rows import with_token_rows

_SHORT_SEQ_LEN = 64


def build_config(
    options: Options, world: DistContext | None = None, training: bool = True, rows: Sequence[Rows] = ()
) -> RunConfig:
    """The config of a run that reads no data files. It leaves room for the images of `rows`."""
    world = world or DistContext()
    origin, request = open_run(options, world, training)
    return resolve_config(origin, request.with_images(origin.image_load_of(rows) if rows else None), world)


def build_config_and_data(
    options: Options, world: DistContext, display: Display, training: bool, tools: Tools = None
) -> tuple[RunConfig, RunData]:
    """The config of `train` or `eval`, and the data that it is planned for."""
    with display.phase("Copying the records", announce=False):
        options = store_records(options)
    with display.phase("Planning", announce=False):
        origin, request = open_run(options, world, training)
        _check_may_fit(request)
    for warning in origin.source.warnings:
        display.warn(warning)
    data = load_data(origin, request, display, tools)
    with display.phase("Planning", announce=False):
        return resolve_config(origin, request, world, data), data


def open_run(asked: Options, world: DistContext, training: bool) -> tuple[ModelSource, PlanRequest]:
    """Opens the model and measures the machine. These checks are quick, so a mistake shows at once.

    The request's options have absolute paths, and the defaults that do not depend on the data. Its mesh is the one
    that takes the least memory, and its machine is measured before NCCL has taken its part.
    """
    options = replace(asked, **_machine_options(asked, world), **_absolute_paths(asked))
    if training:
        check_batch(options)
        check_objective(options)
        check_schedule(options)
    origin = open_model(options, Source(asked.model, asked.tokenizer, asked.revision))
    source = origin.source
    if not source.bare:
        refuse_quantization(source.config)
    spec = orient_experts(origin.spec, origin.family.names, source)
    train_tokens: tuple[str, ...] = ()
    if origin.lora:
        train_tokens, spec = with_token_rows(options.train_tokens, spec, source, rows=None)

    # Defaults that all ranks must share, whatever their nodes' sizes and clocks.
    node_sizes, dates = zip(*world.all_gather_object((world.local_size, datetime.date.today())), strict=True)
    ranks_per_node = math.gcd(*node_sizes)
    mesh = leanest_mesh(options, spec, world.size, ranks_per_node)
    device = world.select_gpu() if options.device == "cuda" else torch.device("cpu")
    machine = this_machine(device, world, world.size, world.local_size).in_nodes_of(ranks_per_node, world.size)

    is_rl = training and options.objective == "grpo"
    aux_loss_coef = options.aux_loss_coef
    if aux_loss_coef is None:
        aux_loss_coef = 0.0 if is_rl else default_aux_loss_coef(spec, source.bare)
    options = replace(
        options,
        **origin.lora_options,
        train_tokens=train_tokens,
        revision=source.commit,
        epochs=options.epochs or (None if options.max_steps or options.token_budget else 1),
        template_date=options.template_date or dates[0],
        max_image_tokens=options.max_image_tokens
        or (origin.adapter.folder.max_image_tokens if origin.adapter else None),
        share_prefixes=options.share_prefixes is not False,
        aux_loss_coef=aux_loss_coef,
        freeze=tuple(sorted(set(options.freeze))),
    )
    request = PlanRequest(options, spec, mesh, machine, training, accumulates=is_rl)
    if options.exchange == "deepep" and (training or mesh.ep > 1):  # One GPU may evaluate a cluster's run.yaml.
        check_deepep(world, mesh, spec, device)
    return replace(origin, spec=spec), request


def load_data(origin: ModelSource, request: PlanRequest, display: Display, tools: Tools = None) -> RunData:
    """Tokenises and packs the data. Without training, that is what `eval_split` holds out, or else all of it."""
    options = request.options
    if options.objective == "grpo":
        return _load_prompts(origin, options, display, tools)
    sharing = sharing_of(options, origin.spec)
    images = image_reader(origin.source, origin.spec, options)
    with display.phase("Tokenising", announce=False) as advance:
        dataset, eval_dataset = open_data(
            options, origin.spec.vocab_size, lambda: origin.source.tokenizer, advance, request.training, sharing, images
        )
        context = origin.spec.config.max_position_embeddings
        shape = choose_shape(options, dataset, eval_dataset, context, request.training)
        if request.training:
            rows = dataset.pack(shape.options)
            eval_rows = dataset.pack_eval(eval_dataset, shape.options)
        else:
            rows = dataset.pack(shape.options, held=bool(options.eval_split), dense=True)
            eval_rows = None
    return _shown(dataset, shape, rows, eval_rows, display)


def open_prompts(
    source: Source, spec: Spec, options: Options, tools: Tools = None
) -> tuple[PromptRows, PromptRows | None]:
    """The prompts of an RL run: those to train on, and those that are held out."""
    kind: Callable[..., PromptReader] = PromptReader if tools is None else partial(EnvironmentPromptReader, tools=tools)
    reader = kind(
        options=replace(options, template_date=options.template_date or datetime.date.today()),
        vocab_size=spec.vocab_size,
        context=context_length(spec),
        tokenizer=lambda: source.tokenizer,
        template=find_template(options.chat_template),
        images=image_reader(source, spec, options),
        new_tokens=options.max_new_tokens,
    )
    return read_prompts(reader)


def _load_prompts(origin: ModelSource, options: Options, display: Display, tools: Tools) -> RunData:
    with display.phase("Tokenising", announce=False):
        rows, eval_rows = open_prompts(origin.source, origin.spec, options, tools)
    longest = max(rows.longest_prompt, eval_rows.longest_prompt if eval_rows else 0)
    shape = Shape(with_rl_shape(options, longest, sharing_of(options, origin.spec)))
    return _shown(None, shape, rows, eval_rows, display)


def _shown(dataset: Blend | None, shape: Shape, rows: Rows, eval_rows: Rows | None, display: Display) -> RunData:
    display.rows("Data", rows)
    if eval_rows is not None:
        display.rows("Eval data", eval_rows)
    steps = count_steps(shape.options, rows)
    return RunData(dataset=dataset, shape=shape, rows=rows, eval_rows=eval_rows, steps=steps)


def resolve_config(
    origin: ModelSource, request: PlanRequest, world: DistContext, data: RunData | None = None
) -> RunConfig:
    """Places the model on the ranks, picks the fastest strategy that fits, and fills in the last defaults."""
    shape = data.shape if data else _usual_shape(request)
    options = shape.options
    defaults: dict[str, Any] = {"learning_rate": peak_rate(options, random_weights=origin.source.bare)}
    spec = request.spec
    if data:
        defaults["warmup_steps"] = warmup_steps(options, data.steps)
    if data and origin.lora:
        defaults["train_tokens"], spec = with_token_rows(options.train_tokens, spec, origin.source, data.rows)
    if data:
        spec = replace(spec, images=origin.image_load_of(data.parts))
    elif request.training:
        spec = replace(spec, images=origin.image_load(options.max_image_tokens))

    device = selected_device(options)
    # A Session, an RL run or a teacher without data may get any examples.
    may_fork = (request.accumulates or not request.training) and sharing_of(options, spec) is not None
    forks = data.forks if data and not request.accumulates else may_fork
    request = _on_fastest_mesh(replace(request, options=options, spec=spec, forks=forks), world, device)
    weights = _source_weights(origin, request, device)
    is_local = origin.source.commit is None  # The hub's weights are fetched only once the run is known to fit.
    if is_local and _needs_stored_formats(origin, request):
        request = replace(request, stored_formats=stored_formats(weights.layout))
        weights = _source_weights(origin, request, device)
    strategy = _search(request, shape)
    return RunConfig(
        options=replace(options, **defaults, **_planned_options(request, strategy)),
        origin=origin,
        weights=weights,
        request=request,
        strategy=strategy,
        shape=shape,
        world=world,
        device=device,
    )


def replan(config: RunConfig) -> RunConfig:
    """Plans again if the weights' files, or the memory that is free now that the data is loaded, call for it."""
    request = config.request
    weights = config.weights
    world = config.world
    if _needs_stored_formats(config.origin, request):
        request = replace(request, stored_formats=stored_formats(weights.layout))
        weights = _source_weights(config.origin, request, config.device)

    untrained_bytes = 0
    layout = weights.layout if weights.model.lora else weights.layout.with_frozen_untrained(config.dtype)
    if config.training:  # A save holds the untrained tensors in host memory.
        untrained_bytes = sum(tensor.entry.nbytes for tensor in layout.untrained.values())
    measured = this_machine(config.device, world, world.size, world.local_size)
    held = untrained_bytes / world.size + _reference_bytes(config)
    request = replace(request, machine=request.machine.settled(measured, held))
    if weights is config.weights and config.strategy.fits(request.room):
        return config
    strategy = _search(request, config.shape)
    options = replace(config.options, **_planned_options(request, strategy))
    return replace(config, options=options, weights=weights, request=request, strategy=strategy)


def check_and_replan(config: RunConfig, *data: Rows | None) -> RunConfig:
    """Refuses an adapter that is for other weights, an incomplete tower and ranks that differ, and then plans again."""
    if config.adapter:
        config.adapter.check_base(config.options.model, config.weights.stored, config.options.seed)
    if config.model.spec.images:
        config.weights.check_tower()
    check_ranks_agree(config, *data)
    return replan(config)


def fetch_and_replan(config: RunConfig, data: RunData, display: Display) -> RunConfig:
    """The last step of `train` and `eval` before they load: the download, `check_and_replan`, and the overview."""
    if not os.path.exists(config.options.model):
        # On a terminal the hub's client draws bars of its own.
        with display.phase(f"Fetching {config.options.model} from the hub or its cache", bar=False):
            config.source.weight_folder()
    with display.phase("Planning"):
        config = check_and_replan(config, data.rows, data.eval_rows)
    show_overview(config, data.rows, display)
    return config


def load_state(config: RunConfig, checkpoint: Manifest | None = None) -> TrainState:
    """Allocates this rank's shards, and loads them from the source or from a checkpoint."""
    strategy = config.strategy
    dithers = config.weights.dither_offsets(config.training)
    storage = Storage(
        strategy.model_graph,
        config.mesh,
        config.world.rank,
        config.state_dtypes,
        config.device,
        strategy.placement,
        dithers,
    )
    config.weights.fill(storage, config.options.seed, checkpoint)
    state = state_over(config, storage)
    if state.planned_tower:
        state.planned_tower.load()
    config.world.all_gather_object(None)  # Ranks load at different speeds, and NCCL would not wait for long.
    return state


def state_over(config: RunConfig, storage: Storage) -> TrainState:
    """The state of a run whose shards are in `storage`."""
    tower = None
    if vision := config.model.spec.vision:
        tower = VisionTower(vision, partial(config.weights.read_tower, storage.device), config.dtype, storage.device)
    return TrainState(
        model=config.model,
        storage=storage,
        strategy=config.strategy,
        world=config.world,
        seq_len=config.seq_len,
        deterministic=config.options.deterministic,
        objective=objective_of(config.options),
        tower=tower,
    )


def leanest_mesh(options: Options, spec: Spec, ranks: int, ranks_per_node: int) -> Mesh:
    """The mesh with the axes that are given, which otherwise takes the least memory."""
    mesh = choose_mesh(ranks, ranks_per_node, spec.experts, *options.axes)
    check_context_parallel(spec, mesh)
    check_exchange(options, spec, mesh)
    return mesh


def selected_device(options: Options) -> torch.device:
    """The device that `open_run` has selected for this rank."""
    return torch.device("cuda", torch.cuda.current_device()) if options.device == "cuda" else torch.device("cpu")


def _machine_options(options: Options, world: DistContext) -> dict[str, Any]:
    if options.nproc not in (None, world.size):
        raise UserError(
            f"--nproc is {options.nproc}, but the job has {world.size} rank(s). "
            f"Give --nproc {world.size}, or start that many ranks with torchrun."
        )
    device = choose_device(options.device)
    if device == "cpu" and options.cuda_graph not in (None, "off"):
        raise UserError(f"--cuda-graph {options.cuda_graph} needs a GPU, and this run has none. Use --cuda-graph off.")
    cuda_graph = options.cuda_graph or ("full" if device == "cuda" else "off")
    return {"device": device, "cuda_graph": cuda_graph, "nproc": world.size}


def _absolute(name: str, is_data: bool = False) -> str:
    """A local path or pattern as it reads from anywhere. A hub id stays as it is."""
    path = Path(os.path.expanduser(name))
    if path.exists() or (is_data and is_prefix(str(path))):
        return str(path.absolute())
    return str(Path(glob.escape(os.getcwd()), path)) if is_pattern(name) else name


def _absolute_paths(options: Options) -> dict[str, Any]:
    return {
        "model": _absolute(options.model),
        "adapter": options.adapter and _absolute(options.adapter),
        "init_from": options.init_from and str(Path(os.path.expanduser(options.init_from)).absolute()),
        "teacher": options.teacher and _absolute(options.teacher),
        "tokenizer": options.tokenizer and _absolute(options.tokenizer),
        "data": tuple(_absolute(name, is_data=True) for name in options.data),
        "eval_data": tuple(_absolute(name, is_data=True) for name in options.eval_data),
        "chat_template": options.chat_template and _absolute(options.chat_template),
        "data_cache": options.data_cache and str(Path(os.path.expanduser(options.data_cache)).absolute()),
        "output_dir": str(Path(os.path.expanduser(options.output_dir)).absolute()),
    }


def _usual_shape(request: PlanRequest) -> Shape:
    """The shape of the batches where there is no data to fit it to."""
    if request.options.seq_len:
        return Shape(request.options)
    seq_len = min(USUAL_SEQ_LEN, request.spec.config.max_position_embeddings)
    return Shape(replace(request.options, seq_len=seq_len))


def _does_not_fit(request: PlanRequest) -> str:
    return f"The run does not fit. {explain_no_fit(request, smallest_strategy(request))}"


def _check_may_fit(request: PlanRequest) -> None:
    """Refuses, before the data is read, a run that no data could make fit."""
    options = request.options
    smallest = request.with_options(
        seq_len=options.seq_len or _SHORT_SEQ_LEN, global_batch_size=options.global_batch_size or options.batch_unit
    )
    meshes = [request.mesh]
    if options.device == "cuda" and options.mesh_is_open:
        # A long sequence may need experts that are not split, since only those go in slices.
        meshes.append(replace(request.mesh, ep=1, egtp=request.mesh.ranks))
    if not any(can_fit(replace(smallest, mesh=mesh)) for mesh in dict.fromkeys(meshes)):
        raise UserError(_does_not_fit(request))


def _on_fastest_mesh(request: PlanRequest, world: DistContext, device: torch.device) -> PlanRequest:
    """GPUs take their fastest mesh and connect it, and then measure what NCCL has left. CPUs shard everything."""
    if device.type != "cuda" or world.size == 1:
        return request
    mesh = fastest_mesh(request)
    options = request.options
    world.check_same(
        {"--seq-len": options.sequence_length, "--global-batch-size": options.batch_sequences, "their placement": mesh}
    )
    connect_ranks(world, device, options, request.spec, mesh, request.training)
    measured = this_machine(device, world, world.size, world.local_size)
    return replace(request, mesh=mesh, machine=replace(measured, hardware=request.machine.hardware))


def _source_weights(origin: ModelSource, request: PlanRequest, device: torch.device) -> SourceWeights:
    model = request.build_model(device)
    dtype = getattr(torch, request.options.dtype)
    moving_bias = bool(request.options.router_bias_rate)
    return SourceWeights(origin.source, model, origin.family.names, dtype, moving_bias, origin.adapter)


def _needs_stored_formats(origin: ModelSource, request: PlanRequest) -> bool:
    """True until a quantised model's files have been read: only its tensors say which of them are quantised."""
    return not origin.source.bare and request.stored_formats is None and bool(announced_formats(request.spec))


def _reference_bytes(config: RunConfig) -> int:
    """The host memory in which a rank keeps the reference policy of --kl-coef."""
    if not (config.training and config.options.kl_coef):
        return 0
    graph = config.strategy.model_graph
    return sum(config.mesh.share(graph.weights[name], 0).size for name in graph.trained) * config.dtype.itemsize


def _search(request: PlanRequest, shape: Shape) -> Strategy:
    strategy = search(request)
    if strategy is None:
        raise UserError(shape.explain(_does_not_fit(request)))
    return strategy


def _planned_options(request: PlanRequest, strategy: Strategy) -> dict[str, Any]:
    """The values of the options that the planner has chosen. No value of --recompute means some of the layers."""
    is_selective = strategy.recompute and not strategy.recomputes_all
    return {
        "global_batch_size": request.options.batch_sequences,
        "micro_batch_size": strategy.micro_batch_size,
        "recompute": None if is_selective else strategy.recompute,
        "gtp": request.mesh.gtp,
        "ep": request.mesh.ep,
        "egtp": request.mesh.egtp,
    }
