"""What workers need in order to run as several."""
