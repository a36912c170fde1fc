"""Giving up a `tagged` block on every rank."""
