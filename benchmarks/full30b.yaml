# Every weight of Qwen3-30B-A3B on one H100. `python -m benchmarks.offload full30b` supplies random tokens.
model: benchmarks/qwen3-30b-a3b.json
seq_len: 4096
global_batch_size: 32
max_steps: 4
optimizer_state: 8bit
early_update: true
max_grad_norm: 0
learning_rate: 1e-5
lr_scheduler: constant
no_export: true
