"""The app's icon in each system's format."""

import struct
from collections.abc import Callable

from installer.bundle import conda
from installer.bundle.steps import run
from installer.bundle.targets import cache
from installer.source.environment import ROOT

SVG = ROOT / "resources" / "icons" / "lorikeet.svg"
_ICO_SIZES = (16, 24, 32, 48, 64, 256)
_ICNS_KINDS = {b"ic11": 32, b"ic12": 64, b"ic07": 128, b"ic08": 256, b"ic09": 512, b"ic10": 1024}


def png(size: int) -> bytes:
    file = cache() / f"icon-{size}.png"
    run(f"Drawing the icon at {size}", conda.tool("resvg"), "--width", str(size), SVG, file)
    return file.read_bytes()


def ico(draw: Callable[[int], bytes] = png) -> bytes:
    images = [draw(size) for size in _ICO_SIZES]
    table, offset = struct.pack("<3H", 0, 1, len(images)), 6 + 16 * len(images)
    for size, image in zip(_ICO_SIZES, images, strict=True):
        table += struct.pack("<4B2H2I", size % 256, size % 256, 0, 0, 1, 32, len(image), offset)
        offset += len(image)
    return table + b"".join(images)


def icns(draw: Callable[[int], bytes] = png) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return kind + struct.pack(">I", len(data) + 8) + data

    return chunk(b"icns", b"".join(chunk(kind, draw(size)) for kind, size in _ICNS_KINDS.items()))
