"""Record schemas: converts a record's fields to a text, a pair, a chat, a preference or token ids."""
