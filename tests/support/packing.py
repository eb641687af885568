"""Packing a checkpoint as AWQ or GPTQ would. A test holds this equal to those tools' own."""

import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.models import edit_json


def words(values, bits=4):
    """Pack each row's values into signed words, the first into the lowest bits."""
    fields = values.astype(np.uint32).reshape(len(values), -1, 32 // bits)
    shifts = np.arange(0, 32, bits, dtype=np.uint32)
    return np.ascontiguousarray(np.bitwise_or.reduce(fields << shifts, axis=2)).view(np.int32)


def pack(method, levels, zeros, scales):
    """`levels` is [outputs, inputs], and the others [outputs, groups]."""
    parts = {"scales": np.ascontiguousarray(scales.T, np.float16)}
    if method == "awq":
        order = np.arange(len(levels)).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
        return parts | {"qweight": words(levels[order].T), "qzeros": words(zeros[order].T)}
    groups = np.arange(levels.shape[1], dtype=np.int32) // (levels.shape[1] // zeros.shape[1])
    qweight = np.ascontiguousarray(words(levels).T)
    return parts | {"qweight": qweight, "qzeros": words((zeros.T - 1) % 16), "g_idx": groups}


def quantize(weight, size, symmetric):
    groups = weight.astype(np.float32).reshape(len(weight), -1, size)
    high = np.abs(groups).max(2) if symmetric else np.maximum(groups.max(2), 0)
    low = -high if symmetric else np.minimum(groups.min(2), 0)
    scales = np.maximum((high - low) / 15, 1e-4).astype(np.float16).astype(np.float32)
    zeros = np.full_like(scales, 8) if symmetric else np.rint(-low / scales).clip(0, 15)
    levels = np.rint(groups / scales[..., None] + zeros[..., None]).clip(0, 15)
    values = ((levels - zeros[..., None]) * scales[..., None]).reshape(weight.shape)
    return levels.reshape(weight.shape).astype(np.int64), zeros.astype(np.int64), scales, values


def write_packed(source, folder, method, size=32, symmetric=None, plain=()):
    """Return the dequantized weights. Modules that end with one of `plain` are left as they are."""
    folder.mkdir(parents=True)
    for file in source.glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    tensors, dequantized = load_file(source / "model.safetensors"), {}
    symmetric = method == "gptq" if symmetric is None else symmetric
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        if not (module := name.removesuffix(".weight")).endswith(plain):
            *parts, dequantized[name] = quantize(tensors.pop(name), size, symmetric)
            tensors |= {f"{module}.{part}": value for part, value in pack(method, *parts).items()}
            if method == "gptq":
                tensors.setdefault(f"{module}.bias", np.zeros(len(parts[0]), np.float16))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    said = {"quant_method": method, "bits": 4, "group_size": size, "sym": symmetric}
    edit_json(folder / "config.json", quantization_config=said)
    return dequantized
