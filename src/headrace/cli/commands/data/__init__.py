"""`headrace data`, which shows the examples and sequences that training would see."""
