"""The memory that importing a checkpoint allocates, for one layer as wide as Llama 405B's.

A model's depth adds nothing, since tensors are taken one by one. Run it on Linux, with 40 GB free:
python -m benchmarks.checkpoint_import
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from app.models import synthetic
from benchmarks.hollow import QWEN_7B, write_hollow_tensors

WIDEST = QWEN_7B | {
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "num_hidden_layers": 1,
    "tie_word_embeddings": True,
}
GROUP, TARGET = 128, 1e9


def write_checkpoint(folder: Path, method: str | None) -> Path:
    synthetic.write_checkpoint(folder, synthetic.TINY)  # for its tokenizer
    said = {"quantization_config": {"quant_method": method, "group_size": GROUP}} if method else {}
    (folder / "config.json").write_text(json.dumps(WIDEST | said))
    width = WIDEST["hidden_size"]
    norms = ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm")
    shapes: dict[str, tuple[int, ...]] = {f"model.{norm}.weight": (width,) for norm in norms}
    shapes["model.embed_tokens.weight"] = (WIDEST["vocab_size"], width)
    for module, (rows, columns) in synthetic.linear_shapes(WIDEST).items():
        packed = {
            "qweight": (columns, rows // 8) if method == "awq" else (columns // 8, rows),
            "qzeros": (columns // GROUP, rows // 8),
            "scales": (columns // GROUP, rows),
        }
        parts = packed if method else {"weight": (rows, columns)}
        shapes |= {f"{module}.{part}": shape for part, shape in parts.items()}
    write_hollow_tensors(folder / "model.safetensors", shapes)
    return folder


def allocated(process: psutil.Process) -> int:
    """Leave out the pages of mapped files, which the system takes back whenever it likes."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for memory in (p.memory_info() for p in (process, *process.children(recursive=True))):
            total += memory.rss - memory.shared
    return total


def main() -> int:
    peaks = []
    for method in ("awq", "gptq", None):
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_checkpoint(Path(scratch, "m"), method)
            command = [sys.executable, "-m", "app.cli", "model", "add", str(folder)]
            began, peak, env = time.perf_counter(), 0, os.environ | {"LORIKEET_HOME": scratch}
            with psutil.Popen(command, env=env, stderr=subprocess.DEVNULL) as process:
                while process.poll() is None:
                    peak = max(peak, allocated(process))
                    time.sleep(0.01)
            if process.returncode:
                sys.exit(f"The import failed. Is there room in {tempfile.gettempdir()}?")
            size = (folder / "model.safetensors").stat().st_size
            seconds, name = time.perf_counter() - began, method or "f16 to Q4_K_M"
            print(f"{name}: {size / 1e9:.1f} GB in {seconds:.0f} s, peak {peak / 1e6:.0f} MB")
            peaks.append(peak)
    return 0 if max(peaks) < TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
