"""Makes a trainer's races visible: NaN in every free buffer, and streams that fall behind."""

from collections import defaultdict

import torch


def _spoil(tensor):
    tensor.view(torch.uint8).fill_(255)  # NaN in every float type, and the largest code of 8-bit state


def poison(trainer):
    """Fills each region with NaN as soon as its last reader is done, on that reader's stream."""
    executor = trainer.executor
    perform = trainer.perform
    last_readers, contents = defaultdict(list), {}  # A content is known by its region and what is in it.

    def touch(op, region, what, fresh):
        if fresh and (region, what) in contents:
            last_readers[contents[region, what]].append(region)
        contents[region, what] = op.id

    for op in executor.plan.ops:
        for name, region in op.reads.items():
            touch(op, region, name, False)
        for name, region in op.writes.items():
            touch(op, region, name, name not in op.continues)
        if op.region:
            fresh = op.kind in ("gather", "load", "reload") or (op.use and op.use.phase == "forward")
            touch(op, op.region, op.input_key or (op.weight, op.part) if op.input_key or op.part else op.weight, fresh)
        if op.sums:
            touch(op, op.sums, op.weight, False)
    for (region, _), reader in contents.items():
        last_readers[reader].append(region)

    def poisoning(op):
        perform(op)
        for region in last_readers[op.id]:
            _spoil(executor.buffers[region])

    for tensor in (
        *executor.buffers.tensors.values(),
        *executor.transport.host_inputs.values(),
        *executor.transport.landing.values(),
    ):
        _spoil(tensor)
    trainer.perform = poisoning


class Stopwatch:
    """On a GPU, holds operations back and notes their times. Both are device work, so graphs replay them."""

    def __init__(self, trainer):
        from tests.runtime.spin import spin

        self.plan = trainer.executor.plan
        perform = trainer.perform
        self._delays = torch.zeros(len(self.plan.ops) + 1, dtype=torch.int64, device=trainer.device)
        self._times = torch.zeros(len(self.plan.ops), 2, dtype=torch.int64, device=trainer.device)

        def watched(op):
            spin(self._delays, op.id, self._times, 2 * op.id)
            perform(op)
            spin(self._delays, len(self.plan.ops), self._times, 2 * op.id + 1)

        trainer.perform = watched

    def hold(self, milliseconds, which):
        """From the next step on, each operation for which `which(op)` is true starts that much later."""
        self._delays[:-1] = torch.tensor([milliseconds * 10**6 * bool(which(op)) for op in self.plan.ops])

    def times(self):
        """Of the last step: when each operation, by its description, really started and when it ended."""
        spans = zip(reversed(self.plan.ops), reversed(self._times.tolist()), strict=True)
        return {self.plan.describe(op): span for op, span in spans}  # Of several alike, the first.
