"""Where weights live, and the executor that hands them to stages."""
