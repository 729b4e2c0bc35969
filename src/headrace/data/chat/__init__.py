"""Chat templates and loss masks: renders a chat, and finds the assistant's answers in the text."""
