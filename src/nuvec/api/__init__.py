"""The public calls: from their arguments to a request for the session, and back to a result."""
