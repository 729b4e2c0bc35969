"""Makes a trainer's races visible: NaN in every free buffer, and streams that fall behind."""

import torch


def poison(trainer):
    """Fills each region with NaN as soon as its last reader is done, on that reader's stream."""
    executor, perform = trainer.executor, trainer.perform
    last_readers, reader = {}, {}
    for op in executor.plan.ops:
        if op.kind == "gather":
            reader[op.weight] = op
        for name in op.reads:
            last_readers[reader[name].id] = (op.id, reader[name].region)
        if op.kind == "reduce_scatter":
            last_readers[op.id] = (op.id, op.region)

    def poisoning(op):
        perform(op)
        for reader_id, region in last_readers.values():
            if reader_id == op.id:
                executor.region(region).fill_(torch.nan)

    for buffer in executor.buffers.values():
        buffer.fill_(torch.nan)
    trainer.perform = poisoning


class Stopwatch:
    """On a GPU, holds operations back and notes their times. Both are device work, so graphs replay them."""

    def __init__(self, trainer):
        from tests.runtime.spin import spin

        self.plan, perform = trainer.executor.plan, trainer.perform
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
