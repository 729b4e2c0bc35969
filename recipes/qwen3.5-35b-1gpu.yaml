# Full fine-tuning of Qwen3.5-35B-A3B's text model, on one H100 with 128 GiB of host memory.
#   headrace plan recipes/qwen3.5-35b-1gpu.yaml --hardware h100
#   headrace train recipes/qwen3.5-35b-1gpu.yaml --data chats.jsonl
model: Qwen/Qwen3.5-35B-A3B
output_dir: runs/qwen3.5-35b-1gpu
max_batch_size: 64  # A large batch hides the transfers of offloaded weights and optimizer state.
optimizer_state: 8bit
early_update: true
max_grad_norm: 0  # The early update cannot clip gradients.
learning_rate: 5e-6
eval_split: 0.02
save_steps: 200
save_total_limit: 1
