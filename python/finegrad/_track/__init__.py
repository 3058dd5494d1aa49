"""Tracking and offloading."""
