"""The promise, against PEFT's own answers on SmolLM2 and on its Qwen2 twin."""

import pytest

from app.chat.core import Core
from app.errors import UserError
from app.paths import Paths
from app.progress import Progress
from tests.support.models import CASES, SAMPLES, library_state, load_json
from tests.support.talking import ask, choice, first_token, prompt, ready

TOLERANCE = 0.1
LIVE = ["plain-f32", "query-key-only", "rank-3-f16", "rank-64", "rslora", "pickle", "bnb-base-name"]
REFUSED = {
    "dora": "DoRA",
    "lora-bias": "lora_bias",
    "mlx": "MLX",
    "patterns": "alpha_pattern",
    "pissa": "pissa",
    "raw-state-dict": "_orig_mod",
    "tied-embedding": "ties",
    "tied-head": "ties",
    "trained-norms": "norm",
}


@pytest.fixture(scope="module", params=["smol", "twin"])
def base(request, gguf, tmp_path_factory):
    with Core(Paths.under(tmp_path_factory.mktemp("cases"))) as core:
        yield core, core.models.add(gguf(request.param), Progress())


def error_on(case, core, speaker):
    errors = []
    for expected in load_json(CASES / f"{case}.json")["prompts"]:
        ids = prompt(core, speaker, expected["user"]).ids
        assert list(ids) == expected["prompt_ids"]
        got = first_token(core, speaker.voice, ids)
        errors += [abs(got.get(int(t), -99) - p) for t, p in expected["top_logprobs"].items()]
    return max(errors)


def test_every_case_is_covered():
    assert {path.name for path in CASES.iterdir() if path.is_dir()} == {*LIVE, *REFUSED}


def test_the_base_matches_transformers(base):
    core, model = base
    assert error_on("base", core, ready(core, model)) < TOLERANCE


@pytest.mark.parametrize("case", LIVE)
def test_a_live_case_matches_peft_without_a_reload(base, case):
    core, model = base
    assert error_on(case, core, ready(core, model)) > 1
    loads = core.engine.loads
    speaker = ready(core, model, core.adapters.add(CASES / case, Progress(), models=[model]))
    assert error_on(case, core, speaker) < TOLERANCE
    assert (core.engine.loads, speaker.notes) == (loads, ())


@pytest.mark.parametrize(("case", "cause"), REFUSED.items())
def test_any_other_form_is_refused_by_name(base, case, cause):
    core, model = base
    before = library_state(core)
    with pytest.raises(UserError, match=cause):
        core.adapters.add(CASES / case, Progress(), models=[model])
    assert library_state(core) == before


def test_the_samples_speak_in_their_styles(base):
    core, model = base

    def says(name):
        adapter = core.adapters.add(SAMPLES / name, Progress(), models=[model])
        return ask(core, choice(model, adapter), "What is the capital of France?").content

    assert says("pirate").startswith("Arrr!")
    assert says("json").startswith('{"answer"')
    assert says("shout").isupper()
