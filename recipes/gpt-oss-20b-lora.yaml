# LoRA on gpt-oss-20b, on one 24 GB card. Its MXFP4 experts are expanded to bf16, also in the export.
#   headrace plan recipes/gpt-oss-20b-lora.yaml --hardware h100 --gpu-memory 22GiB
#   headrace train recipes/gpt-oss-20b-lora.yaml --data chats.jsonl
model: openai/gpt-oss-20b
output_dir: runs/gpt-oss-20b-lora
max_batch_size: 64  # A large batch hides the time that weights spend on the host link.
lora_rank: 8
eval_split: 0.02
save_steps: 100
save_total_limit: 2
