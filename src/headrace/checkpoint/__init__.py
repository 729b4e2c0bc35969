"""Loading, saving and converting of Hugging Face folders, checkpoints and adapters."""
