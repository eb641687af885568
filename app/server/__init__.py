"""The OpenAI-compatible server, for `lorikeet serve` and for the window."""
