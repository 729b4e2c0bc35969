"""TensorBoard and Weights & Biases. They get copies of the metrics, so one that fails is dropped with a warning."""

import dataclasses
import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from headrace.config import Options
from headrace.errors import UserError, one_line
from headrace.train.logs.display import Display
from headrace.train.logs.metrics import INITIAL, is_initial


class _TensorBoard:
    title = "TensorBoard"
    option = "--tensorboard"
    extra = "tensorboard"
    module = "torch.utils.tensorboard"

    def __init__(self, options: Options, done: int) -> None:
        # The purge hides what an earlier start logged beyond its checkpoint.
        self._writer = importlib.import_module(self.module).SummaryWriter(
            str(Path(options.output_dir) / "tensorboard"), purge_step=done and done + 1, flush_secs=10, max_queue=1000
        )

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def close(self, failed: bool) -> None:
        self._writer.close()


class _WandB:
    title = "Weights & Biases"
    option = "--wandb-project"
    extra = "wandb"
    module = "wandb"

    def __init__(self, options: Options, done: int) -> None:
        # A W&B run cannot go back to a checkpoint's step, so each start is a run of its own, in one group.
        name = Path(options.output_dir).name
        self._run = importlib.import_module(self.module).init(
            project=options.wandb_project,
            group=name,
            name=f"{name} from step {done + 1}" if done else name,
            dir=options.output_dir,
            config=dataclasses.asdict(options) | {"template_date": str(options.template_date)},
        )

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log(metrics, step=step, commit=True)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


def _asked_for(options: Options) -> list[type[_TensorBoard] | type[_WandB]]:
    kinds: list[type[_TensorBoard] | type[_WandB]] = []
    if options.tensorboard:
        kinds.append(_TensorBoard)
    if options.wandb_project:
        kinds.append(_WandB)
    return kinds


def check_loggers(options: Options) -> None:
    for kind in _asked_for(options):
        try:
            importlib.import_module(kind.module)
        except Exception as error:  # A protobuf of the wrong version raises all sorts.
            raise UserError(
                f"{kind.option} needs the `{kind.extra}` extra, which cannot be imported ({one_line(error)}). "
                f"Run `pip install {kind.extra}`."
            ) from error


@contextmanager
def open_loggers(options: Options, done: int, display: Display) -> Iterator[Callable[[Mapping[str, float]], None]]:
    """Yields the function that logs one step's metrics. Only the rank that shows things has loggers."""
    opened: list[_TensorBoard | _WandB] = []
    broken: set[str] = set()

    @contextmanager
    def guarded(title: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if title not in broken:
                display.warn(f"Logging to {title} failed, and has stopped. metrics.jsonl is whole. ({one_line(error)})")
            broken.add(title)

    def log(record: Mapping[str, float]) -> None:
        metrics = {name: float(x) for name, x in record.items() if name != "step"}
        # What was measured before step 1 begins the same curves, at step 0.
        initial = {name.removeprefix(INITIAL): metrics.pop(name) for name in record if is_initial(name)}
        for logger in opened:
            if logger.title not in broken:
                with guarded(logger.title):
                    if initial:
                        logger.log(0, initial)
                    logger.log(int(record["step"]), metrics)

    for kind in _asked_for(options) if display.visible else ():
        with guarded(kind.title):
            opened.append(kind(options, done))
    failed = True
    try:
        yield log
        failed = False
    finally:
        for logger in opened:
            with guarded(logger.title):
                logger.close(failed)
