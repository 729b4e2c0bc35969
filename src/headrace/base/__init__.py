"""Shared types, and file and hub access. Every layer may import these modules, and none of them imports torch."""
