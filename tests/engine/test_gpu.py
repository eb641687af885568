"""Planning for a GPU, with devices described to it, and real offload wherever there is a device."""

import psutil
import pytest

from app.engine import hardware
from app.engine.client import describe_build, plan_load
from app.engine.events import Build, Device
from app.engine.jobs import Describe, Load
from app.engine.process import EngineProcess
from app.engine.voice import ModelFile
from app.errors import UserError
from app.formats.gguf_file import read_gguf
from app.progress import Progress
from app.settings import EngineSettings
from tests.support.models import tiny_adapter
from tests.support.talking import CPU, distance, ready, score

MB = 1 << 20


def build_with(*free, kind="gpu"):
    return Build("", "", (), tuple(Device("GPU", "", kind, "CUDA", n, n) for n in free))


def test_auto_counts_weights_cache_buffers_and_adapters(gguf):
    header = read_gguf(path := gguf("smol"))

    def layers(*free, adapters=0, projector=None, **settings):
        model = ModelFile("smol", path, projector)
        plan = plan_load(model, header, EngineSettings(**settings), build_with(*free), adapters)
        return plan.gpu_layers

    assert (layers(), layers(500 * MB), layers(8000 * MB)) == (0, 0, 31)
    some = layers(1000 * MB)
    assert 0 < some < 31
    assert layers(1000 * MB, context=1024) > some > layers(1000 * MB, adapters=1000 * MB)
    assert layers(1000 * MB, flash_attn="off") < some < layers(1000 * MB, 1000 * MB)
    assert layers(1000 * MB, projector=path) < some
    assert (layers(MB, gpu_layers=7), layers(gpu_layers=7)) == (7, 0)


@pytest.mark.parametrize("crashes", [False, True])
def test_auto_steps_down_until_the_model_loads(core, gguf, monkeypatch, crashes):
    real, tried = EngineProcess.result, []

    def with_a_small_gpu(process, request, *rest):
        if isinstance(request, Describe):
            return build_with(8000 * MB)
        if isinstance(request, Load):
            tried.append(request.gpu_layers)
            if request.gpu_layers > 10 and not crashes:
                raise UserError("llama.cpp could not allocate.")
            if request.gpu_layers > 10:
                psutil.Process(process.pid).kill()
        return real(process, request, *rest)

    monkeypatch.setattr(EngineProcess, "result", with_a_small_gpu)
    model = core.models.add(gguf("smol"), Progress())
    loaded = core.engine.load(model.file, EngineSettings(), Progress())
    assert tried == [31, 23, 15, 7]
    assert loaded.notes == ("Loading failed with 31 layers on the GPU, so 7 are there instead.",)
    with pytest.raises(UserError):
        core.engine.load(model.file, EngineSettings(gpu_layers=20), Progress())
    assert tried[4:] == [20]


def test_a_gpu_that_the_build_cannot_use_is_mentioned(tmp_path):
    devices = {"card": ("0x030000", "0x10de"), "net": ("0x020000", "0x8086")}
    for name, (kind, vendor) in devices.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "class").write_text(f"{kind}\n")
        (tmp_path / name / "vendor").write_text(f"{vendor}\n")
    assert hardware.pci_cards(tmp_path) == ["NVIDIA GPU"]
    assert "run.py --backend cuda" in hardware.unused_gpu_note(build_with(), ["NVIDIA GPU"])
    assert hardware.unused_gpu_note(build_with(MB), ["NVIDIA GPU"]) is None
    assert hardware.unused_gpu_note(build_with(), []) is None


@pytest.mark.parametrize("flash_attn", ["auto", "off"])
@pytest.mark.parametrize("layers", [2, "auto"])
def test_offload_agrees_with_the_cpu(core, tiny, tmp_path, layers, flash_attn):
    if not describe_build().gpus:
        pytest.skip("this build of the engine has no GPU")
    adapter = core.adapters.add(tiny_adapter(tmp_path / "lora"), Progress())
    ids, results = list(range(30, 90)), []
    for settings in (CPU, CPU.changed({"gpu_layers": layers, "flash_attn": flash_attn})):
        voices = [ready(core, tiny, *stack, settings=settings).voice for stack in ([adapter], [])]
        results.append([s for voice in voices for s in score(core, voice, ids[:1], ids[1:])])
    assert core.engine.loaded.gpu_layers == (3 if layers == "auto" else layers)
    assert distance(*results) < 0.1
