"""Pictures for the tests, the same on every machine."""

import io

import numpy as np
from PIL import Image

SIZES = {"wide": (200, 130), "tall": (84, 150)}


def picture(name):
    """Blocks of colour. "wide" spans several attention windows, and no side is whole patches."""
    width, height = SIZES[name]
    blocks = np.random.RandomState(width).randint(0, 256, (15, 20, 3)).astype(np.uint8)
    return Image.fromarray(blocks.repeat(10, 0).repeat(10, 1)[:height, :width])


def encoded(image, kind="PNG", **options):
    output = io.BytesIO()
    image.save(output, kind, **options)
    return output.getvalue()
