"""Reading an adapter, checking it against a base, and writing it for the engine."""
