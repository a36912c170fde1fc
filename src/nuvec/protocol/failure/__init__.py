"""Who is lost or has left, and what that means for each call."""
