"""Makes sure that each request is either answered rightly or refused by name."""
