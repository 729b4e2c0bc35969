"""What a run tells of itself: on the terminal, in its folder and to loggers."""
