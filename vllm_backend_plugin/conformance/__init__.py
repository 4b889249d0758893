"""Serves tiny models of each kind through a real engine, to check a backend as a whole."""
