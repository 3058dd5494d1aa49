"""`DagNet`."""
