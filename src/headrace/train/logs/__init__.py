"""A run's logs: on the terminal, in its folder and to loggers."""
