"""RL environments in the convention of TRL, and the rollouts in which a model calls their tools."""
