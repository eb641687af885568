"""Lorikeet: chat with local language models, and hot-swap their LoRA adapters."""

__version__ = "0.1.0"
