"""SmolVLM (Marafioti et al., 2025) and Idefics3: a Llama beside a SigLIP tower."""

from headrace.model.families import llama
from headrace.model.families.family import IDEFICS_TEXT_MODULE, under, wrapper
from headrace.model.families.vision import idefics_vision

WRAPPER = wrapper(
    "idefics3", llama.FAMILY, names=under(llama.FAMILY.names, [IDEFICS_TEXT_MODULE]), vision=idefics_vision
)
