"""Write packed.zip and vision.zip: what AutoAWQ and AutoGPTQ pack, and what transformers answers.

Needs torch, torchvision and peft, and a folder with the unzipped wheels of autoawq 0.2.6 and
auto-gptq 0.7.1: python -m tests.data.make_quantized FOLDER

Only those tools' linear layers are imported, since the rest needs an older transformers.
"""

import importlib
import json
import shutil
import sys
import tempfile
import types
import zipfile
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from app.models import synthetic
from tests.support.pictures import picture

HERE = Path(__file__).parent
MARKS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{% if part.type == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHATS = {
    "text": [("user", "what is this", [])],
    "wide": [("user", "what is this", ["wide"])],
    "tall": [("user", "what is this", ["tall"])],
    "both": [
        ("user", "compare", ["wide", "tall"]),
        ("assistant", "no", []),
        ("user", "again", ["tall"]),
    ],
}
GPTQ = {  # bits, group size, symmetric, shuffled
    "gptq-4-symmetric": (4, 32, True, False),
    "gptq-4": (4, 64, False, False),
    "gptq-2": (2, 32, False, False),
    "gptq-3": (3, 32, False, False),
    "gptq-8-symmetric": (8, 128, True, False),
    "gptq-8": (8, 32, False, False),
    "gptq-4-shuffled": (4, 32, True, True),
    "gptq-4-groups-of-16": (4, 16, True, False),
}


def tool(name):
    """Import one module without running its packages' __init__."""
    for package in ("awq", "awq.utils", "awq.modules", "awq.modules.linear", "auto_gptq"):
        sys.modules[package] = module = types.ModuleType(package)
        module.__path__ = [str(Path(sys.argv[1], *package.split(".")))]
    for package in ("auto_gptq.nn_modules", "auto_gptq.nn_modules.qlinear"):
        sys.modules[package] = module = types.ModuleType(package)
        module.__path__ = [str(Path(sys.argv[1], *package.split(".")))]
    return importlib.import_module(name)


def rounded(weight, bits, groups, symmetric):
    """Return a layer on the grid, and its scales and zero points as [outputs, groups]."""
    members = torch.stack([weight[:, groups == g] for g in range(int(groups.max()) + 1)], 1)
    low, high, top = members.amin(2), members.amax(2), 2**bits - 1
    if symmetric:
        high = members.abs().amax(2)
        low = -high
    scales = ((high - low) / top).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    zeros = zeros.clamp(1, top)
    levels = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = (levels - zeros[:, groups]) * scales[:, groups]
    return layer, scales, zeros


def awq(weight, size):
    """Return AutoAWQ's tensors, and the weight that it reads back from them."""
    layer, scales, zeros = rounded(weight, 4, torch.arange(weight.shape[1]) // size, False)
    packer = tool("awq.modules.linear.gemm").WQLinear_GEMM
    packed = packer.from_linear(layer, 4, size, scales=scales.T.contiguous(), zeros=zeros.T)
    read = tool("awq.utils.packing_utils").dequantize_gemm
    parts = {name: getattr(packed, name).contiguous() for name in ("qweight", "qzeros", "scales")}
    return parts, read(packed.qweight, packed.qzeros, packed.scales.float(), 4, size).T.contiguous()


def gptq(weight, bits, size, symmetric, shuffled):
    outputs, inputs = weight.shape
    groups = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // size
    layer, scales, zeros = rounded(weight, bits, groups, symmetric)
    packed = tool("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(
        bits, size, inputs, outputs, False
    )
    packed.pack(layer, scales, zeros, groups.int())
    values = packed(torch.eye(inputs)).T.contiguous()
    assert torch.equal(values, layer.weight.data)
    parts = {name: getattr(packed, name) for name in ("qweight", "qzeros", "g_idx")}
    return parts | {"scales": packed.scales.half()}, values


def write_layers():
    weight, tensors = torch.randn(64, 128) * 0.1, {}
    made = {name: gptq(weight, *options) for name, options in GPTQ.items()} | {
        "awq": awq(weight, 64)
    }
    for name, (parts, values) in made.items():
        tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
        tensors[f"{name}.expected"] = values
    with tempfile.TemporaryDirectory() as scratch:
        save_file(tensors, Path(scratch, "layers.safetensors"))
        write_zip(Path(scratch), HERE / "packed.zip")


def write_zip(folder, target):
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            entry = zipfile.ZipInfo(path.relative_to(folder).as_posix())
            archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)


def vision_model(kind, folder):
    synthetic.write_checkpoint(folder, synthetic.TINY)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    shutil.rmtree(folder)
    tokenizer.add_special_tokens({"additional_special_tokens": list(MARKS)})
    start, end, image, video = tokenizer.convert_tokens_to_ids(list(MARKS))
    text = {
        key: value
        for key, value in synthetic.TINY.items()
        if key not in ("model_type", "rope_theta")
    }
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    text |= {
        "vocab_size": 544,
        "rope_parameters": rope,
        "bos_token_id": 0,
        "eos_token_id": 2,
        "tie_word_embeddings": False,
    }
    ids = {"vision_start": start, "vision_end": end, "image": image, "video": video}
    tower = {"depth": 2, "num_heads": 2}
    if kind == "Qwen2_5_VL":
        tower |= {
            "hidden_size": 32,
            "intermediate_size": 44,
            "out_hidden_size": 64,
            "fullatt_block_indexes": [1],
        }
    else:
        tower |= {"embed_dim": 32, "hidden_size": 64, "mlp_ratio": 2}
    config = getattr(transformers, f"{kind}Config")(
        text_config=text,
        vision_config=tower,
        tie_word_embeddings=False,
        **{f"{k}_token_id": i for k, i in ids.items()},
    )
    model = getattr(transformers, f"{kind}ForConditionalGeneration")(config).eval()
    for name, values in model.named_parameters():
        is_norm = values.ndim == 1 and name.endswith("weight")
        spread = (
            0.1
            if values.ndim == 1
            else 0.5
            if "embed_tokens" in name
            else values[0].numel() ** -0.5
        )
        values.data = (
            (torch.randn_like(values) * spread * (1 + ("lm_head" in name)) + is_norm).half().float()
        )
    processor = getattr(transformers, f"{kind}Processor")(
        transformers.Qwen2VLImageProcessor(),
        tokenizer,
        transformers.Qwen2VLVideoProcessor(),
        chat_template=TEMPLATE,
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    tensors = {name: t.half() for name, t in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return model, processor


def pack_language_model(model, folder):
    """As in Qwen's own AWQ checkpoints, the head and the tower stay plain, whatever is said."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".layers." in name and name.endswith("proj.weight")]:
        parts, values = awq(tensors.pop(name).float(), 32)
        tensors |= {name.replace("weight", part): tensor for part, tensor in parts.items()}
        model.model.language_model.get_parameter(name[name.index("layers.") :]).data = values
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    said = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": 32,
        "version": "gemm",
        "zero_point": True,
    }
    config["quantization_config"] = said | {"modules_to_not_convert": ["visual"]}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def answers(model, processor):
    found = {}
    for name, chat in CHATS.items():
        messages = [
            {
                "role": role,
                "content": [*({"type": "image"} for _ in shown), {"type": "text", "text": text}],
            }
            for role, text, shown in chat
        ]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        images = [picture(image) for *_, shown in chat for image in shown]
        inputs = processor(text=[text], images=images or None, return_tensors="pt")
        top = model(**inputs).logits[0, -1].log_softmax(-1).topk(20)
        logprobs = dict(
            zip(top.indices.tolist(), (round(v, 4) for v in top.values.tolist()), strict=True)
        )
        found[name] = {"chat": chat, "tokens": inputs["input_ids"].shape[1], "logprobs": logprobs}
    return found


def write_vision(scratch):
    expected = {}
    for kind, name in (("Qwen2VL", "qwen2-vl"), ("Qwen2_5_VL", "qwen2.5-vl-awq")):
        model, processor = vision_model(kind, scratch / name)
        if name.endswith("awq"):
            pack_language_model(model, scratch / name)
        expected[name] = answers(model, processor)
    # The feed-forward's names are the tower's too, where training on text leaves B at zero.
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "up_proj"])
    )
    for name, values in adapted.named_parameters():
        if "lora_B" in name and "visual" not in name:
            values.data = torch.randn_like(values) * 0.5
    adapted.peft_config["default"].base_model_name_or_path = "made-up/qwen2.5-vl-awq"
    adapted.save_pretrained(scratch / "adapter", save_embedding_layers=False)
    (scratch / "adapter" / "README.md").unlink()
    expected["adapter"] = answers(adapted, processor)
    (scratch / "expected.json").write_text(json.dumps(expected))
    write_zip(scratch, HERE / "vision.zip")


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad(), tempfile.TemporaryDirectory() as temporary:
        write_layers()
        write_vision(Path(temporary))
