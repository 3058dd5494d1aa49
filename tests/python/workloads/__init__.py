"""The benchmark programs, as tests."""
