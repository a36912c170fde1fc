"""The order, matching and limits of calls."""
