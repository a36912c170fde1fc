"""Status, statistics and tracing: what a job says of itself."""
