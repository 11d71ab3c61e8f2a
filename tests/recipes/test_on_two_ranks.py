"""torchtitan and OLMo-core, each of which one script runs."""

import json
from pathlib import Path

import pytest

import clipcore
from launch import run_python, torch_ranks
from recipes import scripted

ENGINES = ["torchtitan", "olmo_core"]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    runs = {}

    def results_of_each_rank(engine):
        if engine not in runs:
            folder = tmp_path_factory.mktemp(engine)
            script = Path(__file__).with_name(f"{engine}_ranks.py")
            runs[engine] = folder, *run_python([script, folder], torch_ranks(2), folder)
        folder, codes, printed = runs[engine]
        assert codes == [0, 0], printed[-5000:]
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]

    return results_of_each_rank


@pytest.mark.parametrize("engine", ENGINES)
def test_the_recipe_clips_skips_and_resumes_with_its_history(launched, engine):
    ranks = launched(engine)
    for rank in ranks:
        applied, moved, logged = (
            rank["first"][key] + rank["resumed"][key] for key in ("applied", "moved", "logged")
        )
        scripted.assert_applied(applied, scripted.APPLIED)
        assert moved == [norm > 0 for norm in scripted.APPLIED]
        assert logged == pytest.approx(scripted.NORMS, rel=1e-4, nan_ok=True)
    assert ranks[0]["resumed"]["state"] == ranks[1]["resumed"]["state"]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_loss_spike_on_one_rank_skips_the_step_on_all(launched, engine):
    for rank in launched(engine):
        assert rank["loss"]["moved"] == [True] * 6 + [False]
        assert rank["loss"]["state"]["history"]["losses"] == pytest.approx(scripted.LOSSES)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_recipe_joins_a_run_whose_checkpoint_has_no_history(launched, engine):
    clipper = clipcore.Clipper(scripted.RULE)
    clipper.load_state_dict(launched(engine)[0]["late"]["state"])
    assert (clipper.metrics()["steps"], clipper.metrics()["norm"]) == (1, pytest.approx(8))


def test_decide_reduces_a_dtensor_whose_ranks_hold_3_and_4(launched):
    assert [rank["dtensors"] for rank in launched("torchtitan")] == [pytest.approx([5, 7])] * 2
