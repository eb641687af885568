"""Ways to install Lorikeet."""
