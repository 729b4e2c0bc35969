"""`headrace generate`: a model's answer to a prompt or a chat, through transformers."""
