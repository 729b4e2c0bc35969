# Pretraining of a small MoE, on one H100. Run it from the root of the clone, or give the config as --model.
#   headrace plan recipes/pretrain.yaml --hardware h100
#   headrace train recipes/pretrain.yaml --data corpus.jsonl
model: recipes/pretrain.json
tokenizer: ibm-granite/granite-3.1-1b-a400m-instruct
output_dir: runs/pretrain
seq_len: 2048
global_batch_size: 128
learning_rate: 6e-4
lr_scheduler: wsd
warmup_steps: 200
weight_decay: 0.1
aux_loss_coef: 0.01
eval_split: 0.001
eval_steps: 500
save_steps: 1000
save_total_limit: 2
