"""Reads texts, and measures how far one model's predictions are from another's."""
