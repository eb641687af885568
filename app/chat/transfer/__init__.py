"""Conversations in and out, as files."""
