"""Rollouts from a vLLM or SGLang server, which gets each new version of the weights through a folder."""
