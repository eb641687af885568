"""The CUDA back end: one more file for the engine to load, with NVIDIA's libraries beside it."""

import os
import platform
import shutil
from pathlib import Path

from installer.bundle import compilers, conda, engine
from installer.bundle.steps import cached, fresh, run
from installer.bundle.targets import Target
from installer.source import backends
from installer.source.console import SetupError
from installer.source.environment import ROOT, engine_requirement
from installer.source.vendored import llama_cpp_source

FROM_WINDOWS = ROOT / "build" / "cuda-windows"
DEFINES = engine.LOADABLE | {"GGML_CUDA": "ON", "GGML_CPU": "OFF", "GGML_CUDA_NCCL": "OFF"}
_SHIPPED = ("cudart", "cublas", "cublasLt")


def libraries(target: Target) -> Path:
    if target.system == "macos":
        raise SetupError("macOS has no CUDA.")
    if target.system == "linux":
        recipe = (engine_requirement(), DEFINES, conda.PINS["cuda"])
        return cached("cuda-linux", recipe, lambda folder: _build_on_linux(target, folder))
    if not (FROM_WINDOWS / "ggml-cuda.dll").exists():
        raise SetupError(
            "NVIDIA's compiler cannot build for Windows from Linux. On Windows, run "
            f"`py -m installer cuda-back-end`, and copy the folder that it makes to {FROM_WINDOWS}."
        )
    return FROM_WINDOWS


def _compile(cmake: str | Path, build: Path, *options: str) -> None:
    given = [f"-D{name}={value}" for name, value in DEFINES.items()]
    run(
        "Configuring the CUDA back end",
        cmake,
        "-S",
        llama_cpp_source(),
        "-B",
        build,
        *given,
        *options,
    )
    jobs = ["--config", "Release", "--parallel", str(os.cpu_count() or 2)]
    run("Building the CUDA back end", cmake, "--build", build, "--target", "ggml-cuda", *jobs)


def _build_on_linux(target: Target, folder: Path) -> None:
    toolkit = conda.environment("CUDA toolkit", conda.PINS["cuda"]["toolkit"])
    build, cxx = folder.with_name(f"{folder.name}.build"), compilers.program(target, "g++")
    _compile(
        conda.tool("cmake"),
        build,
        f"-DCMAKE_CUDA_COMPILER={toolkit / 'bin' / 'nvcc'}",
        f"-DCMAKE_CUDA_HOST_COMPILER={cxx}",
        f"-DCMAKE_CXX_COMPILER={cxx}",
        f"-DCMAKE_C_COMPILER={compilers.program(target, 'gcc')}",
        "-DCMAKE_INSTALL_RPATH=$ORIGIN",
    )
    shutil.copy(build / "bin" / "libggml-cuda.so", fresh(folder))
    for name in _SHIPPED:
        shutil.copy(next(toolkit.glob(f"lib/lib{name}.so.[0-9][0-9]")), folder)
    (cudart,) = conda.unpacked("linux-64", conda.PINS["cuda"]["toolkit"][1:2])
    shutil.copy(next(cudart.glob("info/licenses/*")), folder / "CUDA-LICENCE.txt")


def build_on_windows() -> Path:
    """ggml's back ends have a C interface, so MSVC's build of one loads into MinGW's engine."""
    if platform.system() != "Windows" or not (nvcc := backends.cuda_compiler()):
        raise SetupError("This needs Windows, with Visual Studio, CMake and the CUDA Toolkit.")
    toolkit, build = Path(nvcc).parents[1], FROM_WINDOWS.with_suffix(".build")
    _compile("cmake", build)
    shutil.copy(next(build.glob("bin/**/ggml-cuda.dll")), fresh(FROM_WINDOWS))
    for name in _SHIPPED:
        shutil.copy(next(toolkit.glob(f"bin/**/{name}64_*.dll")), FROM_WINDOWS)
    shutil.copy(toolkit / "EULA.txt", FROM_WINDOWS / "CUDA-LICENCE.txt")
    return FROM_WINDOWS
