"""Chats in their template, and where their answers are."""
