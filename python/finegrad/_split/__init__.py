"""Split passes."""
