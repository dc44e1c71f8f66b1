"""`meshgate dashboard`: a page, and the read-only HTTP server between it and the ops service."""
