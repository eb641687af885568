"""The window. Widgets show state and call actions; the objects in `state` decide."""
