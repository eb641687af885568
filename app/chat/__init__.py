"""Conversations, templates and the context budget: from a conversation to an engine job."""
