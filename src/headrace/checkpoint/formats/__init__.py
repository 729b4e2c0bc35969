"""File formats: safetensors, FP8 and 4-bit encodings, PEFT's config and a checkpoint's manifest."""
