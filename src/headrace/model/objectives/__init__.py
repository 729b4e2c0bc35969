"""What the head makes of the logits. It never holds more than a chunk of them."""
