"""Forming: how the ranks of a job find each other, and agree that their links are whole."""
