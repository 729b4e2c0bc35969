"""Plans: when each stage runs and when each weight moves. Plain data: nothing here imports torch."""
