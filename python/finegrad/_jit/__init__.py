"""The decorator."""
