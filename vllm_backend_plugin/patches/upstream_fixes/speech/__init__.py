"""What Whisper needs, from its weights to the answers of the transcription API."""
