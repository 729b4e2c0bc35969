"""Leaves that every layer may import. None of them imports torch."""
