"""`headrace plan`, which simulates a run from its config alone."""
