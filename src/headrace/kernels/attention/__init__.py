"""Attention: variable-length flash attention, cuDNN, RoPE, MLA, and DeepSeek-V4's compressed attention."""
