"""From a record to what it means: a text, a pair, a chat or token ids."""
