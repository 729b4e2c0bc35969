"""`headrace generate`: a model's answers to a prompt, a chat or a file of prompts, from the built-in sampler."""
