"""Write shapes.json. Needs torch and peft: python -m tests.data.make_shapes"""

import json
import tempfile
from pathlib import Path

import peft
import torch
import transformers

from tests.support.models import DATA
from tests.support.shapes import SHAPES, TOKENS, write_shape


def scores(model):
    with torch.no_grad():
        logprobs = model(torch.tensor([TOKENS])).logits[0].log_softmax(-1)
    return [round(float(logprobs[i, token]), 4) for i, token in enumerate(TOKENS[1:])]


results = {"made with": f"transformers {transformers.__version__}, peft {peft.__version__}"}
for name in SHAPES:
    with tempfile.TemporaryDirectory() as folder:
        base, adapter = write_shape(name, Path(folder))
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        results[name] = {"base": scores(model)}
        results[name]["adapted"] = scores(peft.PeftModel.from_pretrained(model, adapter).eval())
lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in results.items())
(DATA / "shapes.json").write_text(f"{{\n{lines}\n}}\n")
