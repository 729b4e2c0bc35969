"""From records to token ids and labels, and the corpus that stores them."""
