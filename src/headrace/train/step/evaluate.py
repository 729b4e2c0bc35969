"""The scores of held-out rows, over all ranks."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice

import numpy as np

from headrace.data import Rows
from headrace.hooks import Evaluation
from headrace.model.objectives.objective import TokenWise
from headrace.train.step.breakdown import Breakdown
from headrace.train.step.inputs import describe_packing
from headrace.train.step.loaded import Loaded
from headrace.train.step.scorer import Scorer, passes_over


def evaluate(
    loaded: Loaded,
    rows: Rows,
    progress: Callable[[int, int], None] = lambda done, total: None,
    passes: int | None = None,
) -> Evaluation:
    objective, breakdown = loaded.objective, Breakdown(loaded.model.spec.vocab_size, rows.source_names)
    scorer = Scorer(loaded, describe_packing(rows, loaded.deterministic), objective)
    loss, figures, targets, terms = 0.0, np.zeros(len(objective.figures)), 0, 0
    for indices in islice(passes_over(len(rows), scorer.inputs.at_once), passes):
        progress(int(indices[0]), len(rows))
        batch, own = rows.take(indices), scorer.inputs.own
        counts, tally = scorer.score(batch)
        loss, targets, terms = loss + tally.loss.item(), targets + counts.targets, terms + counts.terms
        figures += tally.figures[: len(figures)].numpy()
        scores = scorer.inputs.read_scores()
        if loaded.choice.mesh.index("cp", loaded.world.rank) == 0:  # The others have the same rows.
            breakdown.add(batch.targets[own], rows.take_sources(indices[own]), *scores)
    result = Evaluation(loss / terms, targets)
    if isinstance(objective, TokenWise):  # Otherwise a token has no loss of its own.
        result = breakdown.conclude(loaded.world, result.loss, targets)
    return replace(result, figures=dict(zip(objective.figures, (figures / terms).tolist(), strict=True)))
