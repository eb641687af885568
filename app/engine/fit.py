"""How many of a model's layers fit on the GPU."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from app.formats.gguf_file import Gguf

_MB = 1 << 20
_BATCH = 512
# What the driver takes for itself once kernels run, and what the desktop may want next.
_MARGIN_PER_DEVICE = 512 * _MB
_BLOCK = re.compile(r"blk\.(\d+)\.")


def _layer_bytes(model: Gguf, context: int) -> list[int]:
    """Return each layer's weights and KV cache, in the order that llama.cpp offloads them."""
    blocks: Counter[int] = Counter()
    output = 0
    for name, tensor in model.tensors.items():
        if match := _BLOCK.match(name):
            blocks[int(match[1])] += tensor.size
        elif name != "token_embd.weight" or "output.weight" not in model.tensors:
            output += tensor.size  # The embedding stays on the CPU, but a tied head copies it.
    heads = model.number("attention.head_count")
    head_size = model.number("embedding_length") // heads if heads else 0
    width = sum(model.number(f"attention.{kind}_length", head_size) for kind in ("key", "value"))
    cache = 2 * context * width * model.number("attention.head_count_kv", heads)  # f16
    return [output, *(blocks[i] + cache for i in reversed(range(model.number("block_count"))))]


def _compute_bytes(model: Gguf, context: int, flash_attn: bool) -> int:
    """Estimate the largest set of f32 values that one batch has alive at once."""
    activations = 3 * model.number("feed_forward_length") + 8 * model.number("embedding_length")
    scores = 0 if flash_attn else context * model.number("attention.head_count")
    return 4 * _BATCH * (activations + scores + context) + 64 * _MB


def layers_that_fit(
    model: Gguf, free: Sequence[int], context: int, adapter_bytes: int, *, flash_attn: bool
) -> int:
    """`free` has the free bytes of each GPU. Adapters are held on the device of their layer."""
    overhead = _MARGIN_PER_DEVICE + _compute_bytes(model, context, flash_attn)
    room = sum(max(device - overhead, 0) for device in free)
    layers = _layer_bytes(model, context)
    for count, size in enumerate(layers):
        room -= size + adapter_bytes // len(layers)
        if room < 0:
            return count
    return len(layers)


def steps_down(layers: int) -> Iterator[int]:
    """Yield the numbers of layers to try in turn, ending with the CPU alone."""
    yield from dict.fromkeys([layers, layers * 3 // 4, layers // 2, layers // 4, 0])
