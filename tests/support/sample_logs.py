"""Made-up logs in many formats, for the tests of `clipcore._logs`."""

import json
import re
from pathlib import Path

from clipcore._logs import read_log

NORMS = [0.5, 1.25, 12.5, 0.75]
STEPS = [10, 20, 30, 40]


def rows(template, norms=NORMS, steps=STEPS):
    """Repeat the template for each norm, with the step for @S and the norm for @N."""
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

# This longer run has three epochs, and logs every tenth step.
PER_EPOCH, EVERY = 4, 10
RUN = [(step, 1 + step / 1000) for step in range(EVERY, 13 * EVERY, EVERY)]
RUN_STEPS, RUN_NORMS = (list(column) for column in zip(*RUN, strict=True))
# This run went up to step 70 with other norms, and resumed from the end of its first epoch.
RESUMED = [*RUN[:4], (50, 7.5), (60, 80.0), (70, 9.5), *RUN[4:]]
RULER = "-" * 30


def format_run(run, row, summary=""):
    """Repeat `row` for each step of a run, and add `summary` after each epoch.

    @S is the step, @N the norm, @E the epoch, @I the step within the epoch, and @J the first step
    since the row before.
    """
    text = ""
    for step, norm in run:
        epoch, place = divmod(step - EVERY, PER_EPOCH * EVERY)
        values = {"@S": step, "@N": norm, "@E": epoch + 1, "@I": place + EVERY, "@J": place + 1}
        ends_epoch = summary and place + EVERY == PER_EPOCH * EVERY
        template = f"{row}\n{summary}\n" if ends_epoch else f"{row}\n"
        text += re.sub("@[A-Z]", lambda match, values=values: str(values[match[0]]), template)
    return text


def read(content, column=None, name="log"):
    """Write text or bytes to a file in the current folder, and read that as a log."""
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_log(name, column)
