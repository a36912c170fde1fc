"""Who is in the next group of a job that heals."""
