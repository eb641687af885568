"""The main job outside the checkout, from a wheel and from a git address."""

import sys
from functools import partial

import pytest

from installer.source import engine, environment
from installer.source.environment import ROOT
from tests.support.installed import copy_driver, main_job, self_test, sh


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job(source, gguf, display, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        sh(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    sh(sys.executable, "-m", "venv", tmp_path / "venv")
    python = partial(sh, tmp_path / "venv/bin/python", cwd=tmp_path)
    built = engine.wheel(sys.executable, environment.engine_requirement(), "cpu")
    python(
        "-m", "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", built, requirement
    )
    assert python("-c", "import app; print(app.__file__)").startswith(str(tmp_path))
    self_test(partial(sh, tmp_path / "venv/bin/lorikeet", cwd=tmp_path))
    copy_driver(tmp_path)
    main_job(python, gguf("twin", "q4_k_m"))
