"""The README and the docs say what is so: their examples run, and their names and links exist."""
