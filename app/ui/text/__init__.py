"""Markdown on screen. Text goes in through a cursor, never as HTML, so no reply can load a file."""
