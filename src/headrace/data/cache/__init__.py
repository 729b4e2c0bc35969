"""Tokenised and packed data on disk."""
