"""`serve`: watches pods for as long as it lives, and tells everyone who listens."""
