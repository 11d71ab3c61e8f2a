"""JSON documents and notebooks."""

import json

import pytest

from clipcore._logs import LogError
from sample_logs import RESUMED, RUN_NORMS, RUN_STEPS, STATE, read


@pytest.mark.parametrize(
    "damage", ['"loss" 3.5', '"loss": 3.5 3', '"loss": 3.5, x', '"loss": [1,]']
)
def test_damage_is_reported_at_the_line_that_json_loads_names(damage):
    for text in (STATE.replace('"loss": 3.5', damage), STATE.replace("{", f"{{\n{damage},", 1)):
        with pytest.raises(json.JSONDecodeError) as expected:
            json.loads(text)
        with pytest.raises(LogError, match=f"damaged at line {expected.value.lineno}, column"):
            read(text)


def notebook(*outputs):
    streams = [{"output_type": "stream", "name": "stdout", "text": text} for text in outputs]
    code = {"cell_type": "code", "source": ["grad_norm = 99\n"], "outputs": streams}
    title = {"cell_type": "markdown", "source": ["norm: 98"]}
    return json.dumps({"cells": [title, code], "nbformat": 4}, indent=1)


def test_a_notebook_is_read_as_what_its_cells_printed():
    log = read(notebook(["step 1 | norm: 0.5\n", "step 2 | no"], "rm: \x1b[31m7\x1b[0m\n"))
    assert (log.steps.tolist(), log.norms.tolist()) == ([1, 2], [0.5, 7])
    with pytest.raises(LogError, match="saved without output"):
        read(notebook())


def test_sacred_gives_each_metric_its_own_steps():
    steps, norms = zip(*RESUMED, strict=True)
    boxed = [{"dtype": "float64", "py/object": "numpy.float64", "value": norm} for norm in norms]
    other = {"epsilon": [1] * 20, "epsilon_T": list(range(20))}
    for document in (
        {**other, "grad_norm": norms, "grad_norm_T": steps},
        {**other, "grad_norm": boxed, "grad_norm_T": steps},
        {"grad_norm": {"steps": steps, "timestamps": ["noon"] * 15, "values": norms}},
    ):
        log = read(json.dumps(document, indent=1))
        assert (log.norms.tolist(), log.steps.tolist()) == (RUN_NORMS, RUN_STEPS)
