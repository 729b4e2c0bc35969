# Full fine-tuning of Granite 3.1 1B-A400M, on one 24 GB card.
#   headrace plan recipes/granite.yaml --hardware rtx-4090 --gpu-memory 22GiB
#   headrace train recipes/granite.yaml --data chats.jsonl
model: ibm-granite/granite-3.1-1b-a400m-instruct
output_dir: runs/granite
optimizer_state: bf16
learning_rate: 5e-6
eval_split: 0.02
save_steps: 200
save_total_limit: 2
