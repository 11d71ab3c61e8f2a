"""`clipcore run` as users call it. guards_cases.py has the training loops."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from clipcore._cli._main import main
from launch import free_ports, run_cases

RUN = [sys.executable, "-m", "clipcore", "run"]
TRAINING = """
import torch

def train(steps=30, wrap=lambda model: model):
    torch.manual_seed(0)
    model = wrap(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for x in torch.randn(steps, 16, 4):
        optimizer.zero_grad()
        (model(x) - x[:, :1]).square().mean().backward()
        optimizer.step()
"""


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, *parts):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(map(textwrap.dedent, parts)))


def run(command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def test_training_loops_under_the_command(tmp_path, subtests):
    cases = Path(__file__).with_name("guards_cases.py")
    run_cases([cases], [{}], tmp_path, subtests, python_arguments=RUN[1:])


@pytest.mark.parametrize("program", [["project/train.py"], ["-m", "project.train"]])
@pytest.mark.parametrize("ending", ["", "sys.exit(3)", "sys.exit('failed')", "1 / 0"])
def test_a_script_sees_and_gives_what_it_does_under_python(program, ending):
    script = """
        import sys
        print(__name__, __file__, sys.argv, sys.path, input())
        print(sorted({"numpy", "torch"} & set(sys.modules)))
        print("a line", file=sys.stderr)
    """
    write("project/train.py", script, ending)
    arguments = [*program, "--rule", "x", "-h", "--", "-m", "two words"]
    expected = run([sys.executable, *arguments], input="typed")
    found = run([*RUN, *arguments], input="typed")
    assert (found.returncode, found.stdout) == (expected.returncode, expected.stdout)
    nothing = (
        "clipcore: found nothing to guard: the script took no step with a torch.optim.Optimizer."
    )
    assert found.stderr.splitlines() == [*expected.stderr.splitlines(), nothing]


def test_the_environments_own_sitecustomize_still_runs():
    write("extra/sitecustomize.py", "import builtins; builtins.customized = True")
    write("train.py", "print(customized)")
    paths = os.pathsep.join(["extra", os.environ.get("PYTHONPATH", "")])
    assert run([*RUN, "train.py"], env={**os.environ, "PYTHONPATH": paths}).stdout == "True\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the script to run"),
        (["missing.py"], "there is no script 'missing.py'"),
        (["--rule", "step_gard()", "train.py"], "step_gard"),
        (["--save-state", "missing/state.json", "train.py"], "there is no folder missing"),
        (["--save-state", "train.py", "train.py"], "it is the input itself"),
    ],
)
def test_wrong_arguments_are_refused_before_the_script_starts(arguments, message, capsys):
    write("train.py", "")
    assert main(["run", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("os.kill(os.getpid(), signal.SIGINT); signal.pause()", -2),
        pytest.param("1 / 0", 1, marks=pytest.mark.sweep),
    ],
)
def test_the_report_and_the_state_come_after_ctrl_c_or_an_exception(ending, status, capsys):
    start = "import os, signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    write("train.py", TRAINING, start, "train()\nos.chdir('/')\n", ending)
    done = run([*RUN, "--save-state", "state.json", "--rule", "step_guard(0.05)", "train.py"])
    assert (done.returncode, done.stdout) == (status, "")
    assert done.stderr.startswith("clipcore: guarding SGD on Linear (5 weights).")
    assert "Healthy" in done.stderr.partition("Traceback")[2]
    assert "0.05" in json.loads(Path("state.json").read_text())["guard"]
    assert main(["report", "state.json", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["monitors"][0]["steps"] == 30


def assert_one_report(done, steps):
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("clipcore: guarding") == done.stderr.count("the report on") == 1
    assert f"Steps    {steps}\n" in done.stderr
    assert "found nothing" not in done.stderr


@pytest.mark.sweep
@pytest.mark.parametrize("wrap", ["DistributedDataParallel", "fully_shard"])
def test_only_the_first_of_torchruns_ranks_reports(wrap):
    ending = f"""
        from torch.distributed.fsdp import fully_shard
        from torch.nn.parallel import DistributedDataParallel
        torch.distributed.init_process_group("gloo")
        train(wrap={wrap})
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    """
    write("train.py", TRAINING, ending)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    assert_one_report(done := run([*torchrun, *RUN[1:], "train.py"]), 30)
    assert "Healthy: no spike, and no NaN. The loss went from" in done.stderr


@pytest.mark.sweep
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_process_that_the_script_starts_is_guarded(method):
    ending = f"""
        if __name__ == "__main__":
            process = torch.multiprocessing.get_context({method!r}).Process(target=train)
            process.start(), process.join()
    """
    write("train.py", TRAINING, ending)
    assert_one_report(run([*RUN, "train.py"]), 30)


@pytest.mark.sweep
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_the_ranks_that_lightning_starts_are_guarded(strategy):
    script = f"""
        import lightning, torch

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)

            def training_step(self, x):
                return self.layer(x).square().mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.01)

        if __name__ == "__main__":
            options = dict(accelerator="cpu", devices=2, strategy={strategy!r}, max_epochs=1)
            batches = torch.utils.data.DataLoader(torch.randn(320, 4), 8)
            lightning.Trainer(**options).fit(Model(), batches)
    """
    write("train.py", script)
    assert_one_report(run([*RUN, "train.py"]), 20)
