"""The built-in backends. Each module is a pluggy plugin."""
