# Rank-8 LoRA on all of Qwen3-30B-A3B within 24 GiB. `python -m benchmarks.offload lora30b` supplies random tokens.
model: benchmarks/qwen3-30b-a3b.json
seq_len: 4096
global_batch_size: 32
max_steps: 4
lora_rank: 8
gpu_memory: 24GiB
learning_rate: 1e-4
lr_scheduler: constant
no_export: true
