"""Patches for Whisper, from loading its weights to the answers of the transcription API."""
