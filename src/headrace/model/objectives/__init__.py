"""The losses that the head computes from its logits. It never holds more than a chunk of them."""
