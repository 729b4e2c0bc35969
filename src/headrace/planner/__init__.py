"""The planner: chooses the mesh, the micro-batch size, activation checkpointing and offloading, by simulation."""
