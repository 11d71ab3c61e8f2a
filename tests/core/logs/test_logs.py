"""Logs in the forms that trainers write, and that people and spreadsheets save."""

import gzip
import json
import math
import os
import re
import sys

import numpy as np
import pytest

from clipcore._logs import LogError, _series, _source, _text, read_log

NORMS = [0.5, 1.25, 12.5, 0.75]
STEPS = [10, 20, 30, 40]


def rows(template, norms=NORMS, steps=STEPS):
    pairs = zip(steps, norms, strict=True)
    return "".join(template.replace("@S", str(s)).replace("@N", str(n)) + "\n" for s, n in pairs)


HEADER = "step,loss,grad_norm\n"
CSV = HEADER + rows("@S,3.5,@N")
ENTRIES = [{"step": s, "loss": 3.5, "grad_norm": n} for s, n in zip(STEPS, NORMS, strict=True)]
STATE = json.dumps({"log_history": [*ENTRIES, {"step": 40, "eval_loss": 2}]}, indent=2)
JSON_LINES = rows('{"_step": @S, "train": {"gradNorm": @N, "param_norm": 9}}')
WANDB = "low-loss - train/grad_norm"

WITH_STEPS = {
    "csv": CSV,
    "tsv": CSV.replace(",", "\t"),
    "decimal commas": CSV.replace(",", ";").replace(".", ","),
    "quoted decimal commas": HEADER + rows('@S,"3.5","@N"').replace(".", ","),
    "spaces": CSV.replace(",", "   "),
    "savetxt": "# " + CSV.replace(",", " "),
    "markdown": "| step | grad norm |\n|---|---|\n" + rows("| @S | @N |"),
    "title rows": "Gradient norm log,,\nExported,2024,\n\n" + CSV,
    "empty rows and cells": HEADER + rows("@S,,@N\n\n,,\n@S,2.5,"),
    "new header": CSV[: CSV.index("30")] + "grad_norm,step\n12.5,30\n0.75,40\n",
    "lightning": "epoch,grad_2.0_norm/fc.weight,grad_2.0_norm_total,loss_step,step\n"
    + rows("0,9,@N,3,@S"),
    "wandb": f'"Step","{WANDB}","{WANDB}__MIN","{WANDB}__MAX"\n' + rows('"@S","@N","0","99"'),
    "tensorboard csv": "Wall time,Step,Value\n" + rows("1700000000.5,@S,@N"),
    "tensorboard json": json.dumps([[1.5, e["step"], e["grad_norm"]] for e in ENTRIES]),
    "mlflow": rows("17000000000@S @N @S"),
    "glog": rows("I0709 14:02:11.000000 4242 writer.py:31] [@S] grad_norm: @N, loss: 3.5"),
    "bracketed logger": rows("[12:00:01][train][INFO] - [@S] grad_norm: @N"),
    "long table": "step,tag,value\n" + rows("@S,loss,3.5\n@S,grad_norm,@N"),
    "before and after": "step,grad_norm_clipped,grad_norm_pre_clip\n" + rows("@S,1,@N"),
    "trainer state": STATE,
    "trainer state with a title": "My run\n" + STATE,
    "json list": json.dumps(ENTRIES),
    "json columns": json.dumps({"step": STEPS, "grad_norm": NORMS, "val_loss": [1]}),
    "json lines": JSON_LINES,
    "json lines with commas": JSON_LINES.replace("\n", ",\n"),
    "llm.c": rows("s:@S tel:3.1\ns:@S trl:3.5 lr:0.0001 norm:@N"),
    "nanogpt": rows("step @S/500 | loss nan | norm @N | tokens/step 4096"),
    "megatron": rows(" iteration   @S/  500 | grad norm: @N | params norm: 310.2 |"),
    "fairseq": rows("12:00:01,123 INFO epoch 001: loss=3.5, gnorm=@N, num_updates=@S"),
    "tensor": rows("Step @S: weight norm 7, Grad Norm = tensor(@N, device='cuda:0')"),
    "colours": rows("\x1b[31mstep: @S \x1b[38;5;2mgrad_norm:\x1b[0m @N\x1b[39m"),
    "settings first": '{"max_grad_norm": 1.0}\nlayer,size\nfc,10\n' + rows("step @S norm @N"),
    "progress bar": rows("|#| @S/50 [00:01, grad_norm=9]\r|#| @S/50 [00:01, grad_norm=@N]"),
    "newest first": HEADER + rows("@S,3.5,@N", NORMS[::-1], STEPS[::-1]),
    "every rank prints": rows("step @S norm @N\nstep @S norm @N"),
    "resumed": HEADER + "10,3,0.5\n20,3,8\n30,3,9\n40,3,9\n50,3,9\n" + CSV[CSV.index("20") :],
    "joined twice": CSV + CSV,
    "cut row": CSV + "50,3.",
    "cut quotes": CSV + '50,3.5,"0.',
    "cut json": JSON_LINES + '{"_step": 50, "train": {"gradNorm": 0.1',
    "cut exponent": rows("step @S norm @N") + "step 50 norm 1.5e-",
    "cut time": rows("12:00 step @S norm @N") + "12",
    "cut step": rows("norm @N step @S") + "norm 0.5 step 2",
}
WITHOUT_STEPS = {
    "numbers": rows("@N"),
    "numbers with commas": rows("@N").replace(".", ","),
    "numbers with a title": "Export of run 7\n\n" + rows("@N"),
    "one column": "grad_norm\n" + rows("@N"),
    "json numbers": json.dumps(NORMS),
    "trainer console": rows("{'loss': '3.5', 'grad_norm': '@N', 'epoch': '0.01'}"),
    "keras": "epoch,grad_norm,val_loss\n" + rows("@S,@N,NA"),
    "keras resumed": "epoch,grad_norm\n0,0.5\n1,7\n2,7\n1,1.25\n2,12.5\n3,0.75\n",
    "steps within epochs": rows("epoch 1 step @S norm @N", NORMS[:2], [1, 2])
    + rows("epoch 2 step @S norm @N", NORMS[2:], [1, 2]),
    "batch size": rows("batch: 32, grad_norm: @N"),
}


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, column=None, name="log"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_log(str(tmp_path / name), column)

    return write_and_read


SAVED = {
    "plain": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-be"),
}


@pytest.mark.parametrize("form", WITH_STEPS | WITHOUT_STEPS)
def test_every_form_gives_the_same_norms(read, form):
    for save in SAVED.values():
        log = read(save((WITH_STEPS | WITHOUT_STEPS)[form]))
        assert log.norms.tolist() == NORMS
        if form in WITH_STEPS:
            assert (log.steps.tolist(), log.spacing) == (STEPS, 10)
        else:
            assert log.steps is None


@pytest.mark.parametrize("form", WITH_STEPS | WITHOUT_STEPS)
def test_where_the_pieces_of_a_log_end_does_not_matter(read, form, monkeypatch):
    monkeypatch.setattr(_text, "PIECE_LENGTH", 7)
    monkeypatch.setattr(_series, "RECENT", 2)
    for save in SAVED.values():
        assert read(save((WITH_STEPS | WITHOUT_STEPS)[form])).norms.tolist() == NORMS


@pytest.mark.parametrize("count", [4, 5, 6, 7, 4000])
def test_nuls_that_a_crash_left_at_the_start_are_no_encoding(read, count):
    assert read(b"\0" * count + WITH_STEPS["csv"].encode()).norms.tolist() == NORMS


@pytest.mark.parametrize(
    "damage", ['"loss" 3.5', '"loss": 3.5 3', '"loss": 3.5, x', '"loss": [1,]']
)
def test_damage_in_a_document_is_placed_as_pythons_parser_places_it(read, damage, monkeypatch):
    monkeypatch.setattr(_text, "PIECE_LENGTH", 7)
    for text in (STATE.replace('"loss": 3.5', damage), STATE.replace("{", f"{{\n{damage},", 1)):
        with pytest.raises(json.JSONDecodeError) as expected:
            json.loads(text)
        with pytest.raises(LogError, match=f"damaged at line {expected.value.lineno}, column"):
            read(text)


@pytest.mark.parametrize("form", ["csv", "json lines", "megatron", "trainer console", "wandb"])
def test_letter_case_does_not_matter(read, form):
    assert read((WITH_STEPS | WITHOUT_STEPS)[form].upper()).norms.tolist() == NORMS


@pytest.mark.parametrize("template", ["@N", "step @S norm: @N", '{"grad_norm": @N}'])
def test_non_finite_norms_keep_their_place(read, template):
    log = read(rows(template, ["NaN", "1e-3", "Infinity", 2]))
    np.testing.assert_array_equal(log.norms, [math.nan, 0.001, math.inf, 2])


@pytest.mark.parametrize(
    ("text", "norms"),
    [
        ("grad_norm\n0,5\n1,234\n", [0.5, 1.234]),
        ("grad_norm\n0.5\n1,234\n1,234.5\n", [0.5, 1234, 1234.5]),
        ("step;grad_norm\n1;1,234\n2;2,345\n", [1.234, 2.345]),
        ("step;grad_norm\n1;1.234,5\n2;1 234,5\n", [1234.5, 1234.5]),
    ],
)
def test_the_rest_of_the_log_settles_a_comma(read, text, norms):
    assert read(text).norms.tolist() == norms


def test_a_last_number_without_a_line_end(read):
    whole = "norm: 0.28\n" * 12
    assert len(read(whole + "norm: 0.31").norms) == 13
    cut = read(whole + "norm: 0.3")
    assert len(cut.norms) == 12
    assert "cut short" in cut.notes[0]
    unsure = read("norm: 0.5\nnorm: 0.28\nnorm: 0.3")
    assert len(unsure.norms) == 3
    assert "may be cut short" in unsure.notes[0]


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (WITH_STEPS["resumed"], "4 earlier norms are left out"),
        (WITH_STEPS["newest first"], "sorted"),
        (WITH_STEPS["cut json"], "cut short"),
        (WITH_STEPS["cut row"], "no whole norm"),
        (WITH_STEPS["tensorboard csv"], "does not name"),
        (rows("step @S norm @N") + "step 50 SPIKE norm 99\n", "not read: 'SPIKE norm'"),
        ("grad_norm: 1.0\n" + rows("step @S grad_norm @N"), "first at line 1"),
    ],
)
def test_what_is_left_out_or_assumed_is_said(read, text, note):
    assert note in " ".join(read(text).notes)


def test_column_chooses(read):
    text = "step,G/grad_norm,D/grad_norm,size\n" + rows("@S,1,2,@N")
    with pytest.raises(LogError, match=r"'G/grad_norm', 'D/grad_norm'.*--column"):
        read(text)
    assert read(text, "d/GRAD_NORM").norms.tolist() == [2] * 4
    assert read(text, "size").norms.tolist() == NORMS
    with pytest.raises(LogError, match=r"no numbers under 'other'.*'size'"):
        read(text, "other")


@pytest.mark.parametrize(
    "name",
    ["loss", "param_norm", "params norm", "Weight Norm", "layer norm", "max_grad_norm",
     "clipped_grad_norm", "grad_norm_loss", "update_norm"],
)  # fmt: skip
def test_another_quantity_is_never_taken(read, name):
    texts = [f"step,{name}\n" + rows("@S,@N"), rows(f"step @S | {name}: @N")]
    for text in [*texts, f"{name}\n" + rows("@N"), rows(f'{{"{name}": @N}}')]:
        with pytest.raises(LogError, match=f"no column of gradient norms.*{name}.*--column"):
            read(text)


def test_a_download_of_another_tag_is_not_taken(read):
    text = WITH_STEPS["tensorboard csv"]
    assert read(text, name="run-low_loss-tag-train_grad_norm.csv").norms.tolist() == NORMS
    with pytest.raises(LogError, match="--column Value"):
        read(text, name="run-a-tag-train_loss.csv")
    assert read(text, "Value", "run-a-tag-train_loss.csv").norms.tolist() == NORMS


REFUSED = {
    "is empty": " \n",
    "found no gradient norms": "hello\n",
    "holds no numbers": HEADER + "1,3.5,\n",
    "line 6: 'oops' under 'grad_norm' is not a number": CSV + "50,1,oops\n",
    "line 2: '1.2k' under 'norm' is not a number": "norm: 1\nnorm: 1.2k\n",
    "line 2: '-1' under 'norm' is negative": "norm: 1\nnorm: -1\n",
    "'1,234' under 'norm' is ambiguous": "norm: 1,234\nnorm: 2,345\n",
    "'1.234' under 'norm' is ambiguous": "norm: 0,5\nnorm: 1.234\n",
    "or a step and a norm": "1,5\n2,7\n3,4\n",
    "line 2 has 5 cells, but the header has 3": CSV.replace(".", ","),
    "'Mean' is no step": CSV + "Mean,3.5,3.75\n",
    "line 6 is not valid CSV": CSV + '50,"1,2\n60,1,2\n',
    "line 5 is not valid JSON": JSON_LINES + '{"_st\n' + JSON_LINES,
    "5 is not valid JSON": JSON_LINES + '{"grad_norm": 1,}\n',
    "JSON is cut short": STATE[:-60],
    "start over at line 6": CSV + rows("@S,1,7"),
    "several runs, ranks or tensors": rows("step @S norm @N\nstep @S norm 7"),
    "'grad_norm', 'grad_norm (2)'": "grad_norm,grad_norm\n1,2\n",
    "nested more than 50": "[" * 200_000,
    "more than 50 levels": '{"a":' * 60 + "1" + "}" * 60,
    "levels deep": '{"grad_norm": 1, "a":' + "[0," * 60 + "0" + "]" * 60 + "}",
    "compressed": gzip.compress(CSV.encode()),
    "spreadsheet": b"PK\x03\x04",
    "binary": bytes(range(256)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_its_cause(read, cause):
    with pytest.raises(LogError, match=re.escape(cause)):
        read(REFUSED[cause])


def test_the_size_limit(tmp_path, monkeypatch):
    with (tmp_path / "log").open("wb") as sparse:
        sparse.truncate(1_000_000_001)
    with pytest.raises(LogError, match="limit of 1 GB"):
        read_log(str(tmp_path / "log"))
    monkeypatch.setattr(_source, "MAX_BYTES", 10)
    with (tmp_path / "log").open() as stream:
        monkeypatch.setattr(sys, "stdin", stream)
        with pytest.raises(LogError, match="standard input: the log is over the limit"):
            read_log("-")


def test_a_pipe_is_read_like_a_file():
    output, input_ = os.pipe()
    os.write(input_, STATE.encode())
    os.close(input_)
    assert read_log(f"/dev/fd/{output}").norms.tolist() == NORMS
    os.close(output)


def test_folders(tmp_path):
    with pytest.raises(LogError, match="holds no trainer_state"):
        read_log(str(tmp_path))
    for name, text in {"checkpoint-9": "{}", "checkpoint-40": STATE}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "trainer_state.json").write_text(text)
    assert read_log(str(tmp_path)).norms.tolist() == NORMS
    assert read_log(str(tmp_path / "checkpoint-40")).norms.tolist() == NORMS


def write_events(path, steps, norms, *, as_tensor=False):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter
    from tensorboard.util.tensor_util import make_tensor_proto

    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as stream:
        writer = RecordWriter(stream)
        writer.write(Event(wall_time=1, file_version="brain.Event:2").SerializeToString())
        for step, norm in zip(steps, norms, strict=True):
            for tag, x in {"train/loss": 3.5, "train/grad_norm": norm}.items():
                value = {"tensor": make_tensor_proto(x)} if as_tensor else {"simple_value": x}
                event = Event(step=step, summary={"value": [{"tag": tag, **value}]})
                writer.write(event.SerializeToString())
    return path.read_bytes()


def test_event_files_of_a_resumed_run(tmp_path):
    write_events(tmp_path / "a/events.out.tfevents.1", STEPS[:3], [*NORMS[:2], 99.0])
    write_events(tmp_path / "a/events.out.tfevents.2", STEPS[2:], NORMS[2:], as_tensor=True)
    log = read_log(str(tmp_path))
    assert (log.column, log.norms.tolist(), log.steps.tolist()) == ("train/grad_norm", NORMS, STEPS)
    write_events(tmp_path / "b/events.out.tfevents.1", STEPS, NORMS)
    with pytest.raises(LogError, match="several runs"):
        read_log(str(tmp_path))


def test_of_fairseqs_folders_that_of_the_steps_is_read(tmp_path):
    write_events(tmp_path / "train/events.out.tfevents.1", [40], [3.75])
    write_events(tmp_path / "train_inner/events.out.tfevents.1", STEPS, NORMS)
    assert read_log(str(tmp_path)).norms.tolist() == NORMS


def test_event_files_that_cannot_be_read_whole(tmp_path, read, monkeypatch):
    data = write_events(tmp_path / "events", STEPS, NORMS)
    assert read(data[:-3]).norms.tolist() == NORMS[:3]
    with pytest.raises(LogError, match="damaged at byte"):
        read(data[:-5] + b"\x7f" + data[-4:])
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(LogError, match=re.escape("clipcore[tensorboard]")):
        read(data)


def notebook(*outputs):
    streams = [{"output_type": "stream", "name": "stdout", "text": text} for text in outputs]
    code = {"cell_type": "code", "source": ["grad_norm = 99\n"], "outputs": streams}
    title = {"cell_type": "markdown", "source": ["norm: 98"]}
    return json.dumps({"cells": [title, code], "nbformat": 4}, indent=1)


def test_a_notebook_is_read_as_what_its_cells_printed(read):
    log = read(notebook(["step 1 | norm: 0.5\n", "step 2 | no"], "rm: \x1b[31m7\x1b[0m\n"))
    assert (log.steps.tolist(), log.norms.tolist()) == ([1, 2], [0.5, 7])
    with pytest.raises(LogError, match="saved without output"):
        read(notebook())


def test_a_random_sample_of_the_steps_has_their_mean_distance(read):
    log = read(HEADER + rows("@S,3.5,@N", steps=[10, 20, 30, 160]))
    assert (log.spacing, log.steps_per_norm()) == (10, 50)


def test_a_bare_number_in_brackets_is_a_step_only_if_it_keeps_rising(read):
    steps = [*range(100, 1300, 100), 1100, 1200, 1300]
    log = read("".join(f"[{step}] grad_norm={i}\n" for i, step in enumerate(steps, 1)))
    assert log.norms.tolist() == [*range(1, 11), 13, 14, 15]
    for ranks in (2, 8):
        log = read("".join(f"[{i % ranks}] grad_norm={i + 1}\n" for i in range(40)))
        assert (log.steps, len(log.norms)) == (None, 40)


def test_of_five_quartiles_the_largest_is_read_with_a_note(read):
    log = read("".join(f"grad-norm quartiles 1 2.0e+00 3 4 {n}, threshold=9\n" for n in (5, 60)))
    assert log.norms.tolist() == [5, 60]
    assert ["largest" in note for note in log.notes] == [True]
