"""llama.cpp for any machine: every CPU variant and GPU back end is a file, loaded if it can run."""

import re
import shlex
import shutil
import sys
from pathlib import Path

from installer.bundle import compilers, conda, shader_cache
from installer.bundle.steps import cached, remove, run, write
from installer.bundle.targets import OLDEST_MACOS, Target
from installer.source.console import output_of
from installer.source.engine import RPC_DEFINES
from installer.source.environment import engine_requirement
from installer.source.vendored import llama_cpp_source

_UNUSED = ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")
LOADABLE = {
    "CMAKE_BUILD_TYPE": "Release",
    "BUILD_SHARED_LIBS": "ON",
    "CMAKE_PLATFORM_NO_VERSIONED_SONAME": "ON",
    "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
    "GGML_BACKEND_DL": "ON",
    "GGML_NATIVE": "OFF",
    "GGML_CCACHE": "OFF",
    "LLAMA_OPENSSL": "OFF",
    "LLAMA_SUBPROCESS": "OFF",
    "LLAMA_USE_PREBUILT_UI": "OFF",
} | {f"LLAMA_BUILD_{part}": "OFF" for part in _UNUSED}

_MINGW_FLAGS = (
    # GCC keeps AVX values on a stack that Windows aligns to only 16 bytes.
    "-Wa,-muse-unaligned-vector-move",
    "-D_WIN32_WINNT=0x0A00",
    # MinGW's headers have only the process's names for these. The layout is the same.
    "-DTHREAD_POWER_THROTTLING_STATE=PROCESS_POWER_THROTTLING_STATE",
    "-DTHREAD_POWER_THROTTLING_CURRENT_VERSION=1",
    "-DTHREAD_POWER_THROTTLING_EXECUTION_SPEED=1",
)
_OWN = {
    # The second folder is the runtime's, which has OpenMP.
    "linux": {"GGML_VULKAN": "ON", "CMAKE_INSTALL_RPATH": "$ORIGIN;$ORIGIN/../../../.."},
    "windows": {"GGML_VULKAN": "ON", "GGML_OPENMP": "OFF", "CMAKE_SYSTEM_NAME": "Windows"},
    "macos": {
        "GGML_METAL": "ON",
        "GGML_METAL_EMBED_LIBRARY": "ON",
        "GGML_OPENMP": "OFF",
        "CMAKE_INSTALL_RPATH": "@loader_path",
        "CMAKE_OSX_DEPLOYMENT_TARGET": OLDEST_MACOS,
    },
}


def defines(target: Target) -> dict[str, str]:
    found = LOADABLE | RPC_DEFINES | {"GGML_CPU_ALL_VARIANTS": "ON", "LLAMA_BUILD_MTMD": "ON"}
    if target.system == "windows":
        found |= {f"CMAKE_{language}_FLAGS": " ".join(_MINGW_FLAGS) for language in ("C", "CXX")}
        found["CMAKE_SYSTEM_PROCESSOR"] = "AMD64"
    if target.system == "macos":
        found["CMAKE_OSX_ARCHITECTURES"] = target.machine
    return found | _OWN[target.system]


def libraries(target: Target) -> Path:
    """Return the folder of the engine's libraries, building them the first time."""
    recipe = (engine_requirement(), defines(target), conda.PINS["tools"])
    return cached(f"engine-{target.name}", recipe, lambda folder: _build(target, folder))


def _build(target: Target, folder: Path) -> None:
    # It outlives a failure, so that the next try goes on from there.
    build, source = folder.with_name(f"{folder.name}.build"), llama_cpp_source()
    options = defines(target) | {
        "CMAKE_C_COMPILER": compilers.program(target, "gcc"),
        "CMAKE_CXX_COMPILER": compilers.program(target, "g++"),
    }
    for flags in ("CMAKE_C_FLAGS", "CMAKE_CXX_FLAGS"):  # Asserts would name the builder's folders.
        options[flags] = f"{options.get(flags, '')} {shlex.quote(f'-ffile-prefix-map={source}/=')}"
    if "GGML_VULKAN" in options:
        options |= _vulkan(target, build)
    cmake, ninja = conda.tool("cmake"), f"-DCMAKE_MAKE_PROGRAM={conda.tool('ninja')}"
    given = [f"-D{name}={value}" for name, value in options.items()]
    title = f"the engine for {target.name}"
    run(f"Configuring {title}", cmake, "-S", source, "-B", build, "-GNinja", ninja, *given)
    run(f"Building {title}", cmake, "--build", build, env=_mended_headers(target, build))
    extra = compilers.mingw_runtime(target) if target.system == "windows" else []
    folder.mkdir()
    copies = [shutil.copy(file, folder) for file in (*extra, *_shared_libraries(build / "bin"))]
    strip = ["-x"] if target.system == "macos" else ["--strip-unneeded"]
    run(f"Stripping {title}", compilers.program(target, "strip"), *strip, *copies)
    remove([build])


def _mended_headers(target: Target, build: Path) -> dict[str, str]:
    """GCC 12 passes AMX's strides as a long, which on Windows is too narrow for an address."""
    if target.system != "windows":
        return {}
    found = output_of(compilers.program(target, "g++"), "-print-file-name=include/amxtileintrin.h")
    text = (header := Path(found.strip())).read_text("utf-8").replace("(long)", "(long long)")
    return {"CPATH": str(write(build / "mended" / header.name, text).parent)}


def _shared_libraries(folder: Path) -> list[Path]:
    return [file for file in folder.iterdir() if file.suffix in (".so", ".dll", ".dylib")]


def _vulkan(target: Target, build: Path) -> dict[str, str]:
    tools = conda.tools()
    shaders = cached("shaders", (engine_requirement(), tools.name), Path.mkdir)
    command = [sys.executable, "-IS", shader_cache.__file__, shaders, conda.tool("glslc")]
    script = f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n'
    headers, spirv = conda.unpacked("linux-64", conda.PINS["tools"]["vulkan"])
    loader = tools / "lib" / "libvulkan.so"
    if target.system == "windows":
        names = core_functions((headers / "include/vulkan/vulkan_core.h").read_text("utf-8"))
        exports = write(
            build / "vulkan.def", "\n".join(["LIBRARY vulkan-1.dll", "EXPORTS", *names])
        )
        loader, dlltool = build / "libvulkan-1.a", compilers.program(target, "dlltool")
        run("Describing Vulkan's loader", dlltool, "-d", exports, "-l", loader)
    return {
        "Vulkan_GLSLC_EXECUTABLE": str(write(build / "glslc", script, executable=True)),
        "Vulkan_INCLUDE_DIR": str(headers / "include"),
        "Vulkan_LIBRARY": str(loader),
        "SPIRV-Headers_DIR": str(next(spirv.glob("*/cmake/SPIRV-Headers"))),
        "GGML_VULKAN_SPIRV_INCLUDE_DIR": str(spirv / "include"),
    }


def core_functions(header: str) -> list[str]:
    """The loader exports the functions that have no vendor's suffix."""
    return re.findall(r"VKAPI_CALL (vk\w+(?:[a-z]\d?))\(", header)
