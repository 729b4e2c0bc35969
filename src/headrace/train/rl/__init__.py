"""The parts of an RL run: rollouts, rewards and losses. train/grpo.py makes a step of them."""
