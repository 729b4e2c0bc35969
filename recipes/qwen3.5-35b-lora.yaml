# LoRA on Qwen3.5-35B-A3B, on one 24 GB card. Most of the frozen model waits in host memory.
#   headrace plan recipes/qwen3.5-35b-lora.yaml --hardware h100 --gpu-memory 22GiB
#   headrace train recipes/qwen3.5-35b-lora.yaml --data chats.jsonl
model: Qwen/Qwen3.5-35B-A3B
output_dir: runs/qwen3.5-35b-lora
max_batch_size: 64  # A large batch hides the time that weights spend on the host link.
lora_rank: 8
eval_split: 0.02
save_steps: 100
save_total_limit: 2
