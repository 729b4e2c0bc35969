"""Knowledge distillation: a teacher's top-k tokens, and a student's forward KL divergence from them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from headrace.model.core.batch import Batch, Column, Logits, LossSums
from headrace.model.objectives.cross_entropy import TokenWise

TOP_IDS = "top_ids"
TOP_LOGPROBS = "top_logprobs"  # renormalised over those ids
UNUSED_LOGPROB = -1e4  # of a top-k entry that holds no token. Its id is the target's, and its probability 0.
_TOPK_CHUNK = 256  # tokens. Ranking copies logits that have padding behind them.


@dataclass(frozen=True)
class _TopK(TokenWise):
    top_k: int

    @property
    def columns(self) -> Mapping[str, Column]:
        return {TOP_IDS: Column(torch.int32, (self.top_k,)), TOP_LOGPROBS: Column(torch.float32, (self.top_k,))}


@dataclass(frozen=True)
class TeacherTopK(_TopK):
    """Fills the columns with the teacher's top k among the tokens that the student has. It has no gradient.

    Where most of the teacher's probability is on `foreign` ids, the rest is noise, so the data's token is taught.
    """

    foreign: Tensor = field(compare=False)  # int64 ids, on the logits' device

    def losses(self, logits: Logits, batch: Batch, loss_sums: LossSums, differentiates: bool) -> Tensor:
        assert not differentiates
        ids, logprobs = (batch.columns[name][logits.tokens] for name in (TOP_IDS, TOP_LOGPROBS))
        losses = logits.losses()
        targets = logits.targets.clamp(min=0).long()[:, None]
        logsumexp = logits.scaled(logits.values.gather(1, targets)) + losses[:, None]
        only_target = logprobs.new_full((self.top_k,), UNUSED_LOGPROB)
        only_target[:1].zero_()
        for start in range(0, len(ids), _TOPK_CHUNK):
            piece = slice(start, start + _TOPK_CHUNK)
            values = logits.values[piece]
            foreign_logprobs = logits.scaled(values.index_select(1, self.foreign)) - logsumexp[piece]
            mostly_foreign = foreign_logprobs.exp().sum(1, keepdim=True) > 0.5
            top = values.index_fill_(1, self.foreign, -torch.inf).topk(self.top_k)
            ids[piece] = targets[piece].where(mostly_foreign, top.indices)
            logprobs[piece] = only_target.where(mostly_foreign, logits.scaled(top.values).log_softmax(-1))
        return losses


@dataclass(frozen=True)
class Distillation(_TopK):
    """The forward KL divergence, whose gradient is the student's probabilities less the teacher's.

    That is the cross-entropy's gradient, but for the target and the teacher's tokens. So only those are written anew.
    """

    metrics = ("cross_entropy",)

    def losses(self, logits: Logits, batch: Batch, loss_sums: LossSums, differentiates: bool) -> Tensor:
        top_ids, teacher = (batch.columns[name][logits.tokens] for name in (TOP_IDS, TOP_LOGPROBS))
        targets = logits.targets[:, None]
        ids = torch.cat([targets.clamp(min=0), top_ids], dim=1).long()
        scaled = logits.scaled(logits.values.gather(1, ids))
        cross_entropy = logits.differentiate(batch.target_weight) if differentiates else logits.losses()
        loss_sums.metrics[0].add_(cross_entropy.sum())

        student = scaled - scaled[:, :1] - cross_entropy[:, None]  # log-probabilities, by way of the target's
        teacher_probs = teacher.exp()
        if differentiates:
            is_target = top_ids == targets  # Such entries write the target's gradient again, alike.
            of_target = teacher_probs.where(is_target, 0).sum(1, keepdim=True)
            excess = student.exp() - torch.cat([of_target, of_target.where(is_target, teacher_probs)], dim=1)
            gradient = excess * logits.slope(scaled) * batch.target_weight
            logits.values.scatter_(1, ids, gradient.where(targets >= 0, 0).to(logits.values.dtype))
        return (teacher_probs * (teacher - student[:, 1:])).where(targets >= 0, 0).sum(1)
