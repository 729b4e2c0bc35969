"""`headrace report`, which writes a run's report as one HTML page."""
