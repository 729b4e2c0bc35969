"""The sampler: batched decoding with a paged KV cache, on the trainer's own stages and weights."""
