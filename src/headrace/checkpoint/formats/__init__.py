"""What the files hold, and how their values are encoded."""
