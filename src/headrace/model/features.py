"""The options that depend on the family: each is honoured or refused."""

from dataclasses import replace

from headrace.config import Options
from headrace.errors import UserError
from headrace.model.spec import Spec
from headrace.model.weight import Lora


def lora_of(options: Options) -> Lora | None:
    return Lora(options.lora_rank, options.lora_alpha or 2.0 * options.lora_rank) if options.lora_rank else None


def _refuse_beside_adapters(options: Options, flag: str) -> None:
    if options.lora_rank:
        raise UserError(f"{flag} changes tensors that an adapter cannot hold. Leave out either it or --lora-rank.")


def configure(spec: Spec, options: Options) -> Spec:
    """The spec as this run trains it."""
    kind = spec.config.model_type
    if options.router_bias_rate:
        if not any(router.chooses_by == "selection bias" for router in spec.routers.values()):
            raise UserError(f"This {kind} model has no router bias for --router-bias-rate. Use --aux-loss-coef.")
        _refuse_beside_adapters(options, "--router-bias-rate")
    if options.mtp_loss_weight:
        if spec.mtp is None:
            raise UserError(f"Models of type {kind} have no layer for --mtp-loss-weight. Leave it out.")
        if (depth := spec.mtp_depth) > 1:
            raise UserError(f"The model has {depth} MTP layers, and only one can be trained. Drop --mtp-loss-weight.")
        _refuse_beside_adapters(options, "--mtp-loss-weight")
    return replace(spec, mtp_loss_weight=options.mtp_loss_weight)


def default_aux_loss_coef(spec: Spec, bare: bool) -> float:
    wanted = bare or getattr(spec.config, "output_router_logits", False)
    return (getattr(spec.config, "router_aux_loss_coef", None) or 0.0) if wanted else 0.0
