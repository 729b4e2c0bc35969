"""When each stage runs. Plain data: nothing here imports torch."""
