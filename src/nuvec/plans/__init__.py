"""Collectives as data: pure functions from rank, size and length to a list of moves."""
