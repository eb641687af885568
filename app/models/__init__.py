"""The model library: sources, downloads and checkpoint import."""
