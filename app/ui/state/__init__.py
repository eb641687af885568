"""What the window knows and does, with no widgets."""
