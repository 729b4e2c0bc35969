# Full fine-tuning of Qwen3-30B-A3B, on one node of eight H100s.
#   headrace plan recipes/qwen3-30b-8gpu.yaml --hardware h100
#   headrace train recipes/qwen3-30b-8gpu.yaml --data chats.jsonl
model: Qwen/Qwen3-30B-A3B
output_dir: runs/qwen3-30b-8gpu
nproc: 8
max_batch_size: 64
optimizer_state: bf16
learning_rate: 5e-6
eval_split: 0.02
save_steps: 200
save_total_limit: 2
