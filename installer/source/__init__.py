"""What `run.py` does. Only the standard library may be imported here."""
