"""The `lorikeet` command."""
