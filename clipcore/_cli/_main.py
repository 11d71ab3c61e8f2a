"""The entry point of the `clipcore` command, and its subcommands.

Each subcommand has two functions. `_add_NAME` declares its arguments and is called in `parser`.
`_run_NAME` does the work, prints the result and returns the exit status. It reports bad input by
raising `ValueError`, which `main` turns into one line of error and the exit status 2.
"""

import argparse
import contextlib
import io
import os
import platform
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module, metadata
from pathlib import Path
from typing import TypeAlias

from clipcore._cli import _output, _replay_plot, _replay_summary, _report_plot
from clipcore._cli._monitors import read_monitors, read_norms
from clipcore._errors import ClipWarning, escape_unprintable
from clipcore._guard._settings import make_guard_rule
from clipcore._replay import check_replayable, replay_with_progress
from clipcore._report._monitor_report import format_report, summarize_monitor
from clipcore._rules._parser import parse_rule
from clipcore._rules._rule import PRESETS, Rule, resolve_rule
from clipcore._version import __version__

_Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

# `clipcore info` lists these packages. Some are also distributed under other names.
_PACKAGES = (
    ("numpy",),
    ("torch",),
    ("triton", "pytorch-triton"),
    ("lightning", "pytorch-lightning"),
    ("transformers",),
    ("accelerate",),
    ("deepspeed",),
    ("jax",),
    ("jaxlib",),
    ("optax",),
    ("tensorflow", "tensorflow-cpu", "tf-nightly"),
    ("tf-keras", "tf-keras-nightly"),
    ("keras", "keras-nightly"),
    ("matplotlib",),
    ("tensorboard", "tb-nightly"),
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The names in a log may not fit the console's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", ClipWarning)
            warnings.showwarning = lambda message, *_, **__: _print_problem("warning", message)
            status: int = options.run(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, FloatingPointError, OSError) as error:
        _print_problem("error", error)
        return 2
    except MemoryError:
        hint = "; pass only the lines of the log that have a norm"
        _print_problem("error", "out of memory" + (hint if options.command == "replay" else ""))
        return 2
    except KeyboardInterrupt:
        return 130


def _print_problem(kind: str, message: object) -> None:
    print(f"clipcore: {kind}: {escape_unprintable(str(message))}", file=sys.stderr)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="clipcore",
        description="Gradient clipping that picks its own threshold, and a guard that keeps a "
        "failing run alive.",
    )
    top.add_argument("--version", action="version", version=f"clipcore {__version__}")
    commands = top.add_subparsers(dest="command", required=True)
    _add_run(commands)
    _add_replay(commands)
    _add_report(commands)
    _add_info(commands)
    return top


def _add_output_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--plot", metavar="FILE", type=Path, help="draw a .png, .svg, .pdf or .jpg picture"
    )
    command.add_argument("--json", action="store_true", help="print the report as JSON")


def _add_run(commands: _Commands) -> None:
    command = commands.add_parser(
        "run",
        help="run a PyTorch script with a guard on each optimizer",
        description="Run a PyTorch script as Python would, with a guard on each optimizer, and "
        "print the report to standard error at the end.",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGUMENT ...]",
        allow_abbrev=False,
    )
    command.add_argument("--rule", help='the guards\' rule, such as "step_guard(0.01)"')
    command.add_argument("--no-recover", action="store_true", help="never roll back")
    command.add_argument(
        "--no-limit-rate", action="store_true", help="never lower a learning rate that is too high"
    )
    command.add_argument(
        "--save-state",
        metavar="FILE",
        type=Path,
        help="at the end, write the guards' state as JSON, for clipcore report",
    )
    command.add_argument(
        "-m", dest="is_module", action="store_true", help="SCRIPT is a module, as for python -m"
    )
    command.add_argument(
        "program", metavar="SCRIPT", nargs=argparse.REMAINDER, help="the script, and its arguments"
    )
    command.set_defaults(run=_run_script)


def _run_script(options: argparse.Namespace) -> int:
    from _clipcore_run import RunOptions, launch

    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        raise ValueError("name the script to run, as in: clipcore run train.py --lr 3e-4")
    if not (options.is_module or os.path.exists(program[0])):
        raise ValueError(f"there is no script {program[0]!r}: name it as you would after python")
    if options.rule is not None:
        make_guard_rule(options.rule)  # A wrong rule is refused before the script starts.
    _output.check_targets([options.save_state], [] if options.is_module else [Path(program[0])])
    state_file = options.save_state and str(options.save_state.absolute())
    settings = RunOptions(
        options.rule, not options.no_recover, not options.no_limit_rate, state_file
    )
    launch(["-m", *program] if options.is_module else program, settings)


def _add_replay(commands: _Commands) -> None:
    command = commands.add_parser(
        "replay",
        help="try clipping rules on a training log",
        description="Try clipping rules on the gradient norms in a training log.",
        epilog="The norms must be from before clipping. A replay cannot show how training would "
        "have changed.",
    )
    command.add_argument(
        "log",
        metavar="LOG",
        help="trainer_state.json, CSV, TSV, JSON Lines, TensorBoard events, console text or one "
        "number a line, up to 1 GB and 20 million lines; a monitor's state, or a checkpoint with "
        "one; a checkpoint's or run's folder; or - for standard input",
    )
    command.add_argument(
        "--rule",
        action="append",
        help='such as "zclip(z_thresh=3)"; repeat it to compare. Default: '
        + ", ".join(_default_rules()),
    )
    command.add_argument("--column", metavar="NAME", help="the column or field with the norm")
    _add_output_options(command)
    command.add_argument(
        "--save-state",
        metavar="FILE",
        type=Path,
        help="write the one --rule's state as JSON, for load_state_dict",
    )
    command.set_defaults(run=_run_replay)


def _default_rules() -> list[str]:
    """Return a fixed limit, and each preset that needs no argument and only the global norm."""
    texts = ["clip_norm(1.0)"]
    for name, preset in sorted(PRESETS.items()):
        with contextlib.suppress(TypeError, ValueError):
            check_replayable(preset())
            if name != "no_op":
                texts.append(f"{name}()")
    return texts


def _parse_replayable_rule(text: str) -> Rule:
    rule = parse_rule(text)
    try:
        check_replayable(rule)
    except ValueError as error:
        if resolve_rule(rule).needs.update:
            raise ValueError(f"{error}; spike_guard() is step_guard() without it") from None
        raise
    return rule


def _run_replay(options: argparse.Namespace) -> int:
    if options.save_state and len(options.rule or ()) != 1:
        raise ValueError("--save-state needs exactly one --rule, whose state it saves")
    texts = options.rule or _default_rules()
    rules = [(" ".join(text.split()), _parse_replayable_rule(text)) for text in texts]
    _output.check_plot(options.plot)
    log, monitor = read_norms(options.log, options.column)
    _output.check_targets([options.plot, options.save_state], log.files)

    replays = []
    for number, (text, rule) in enumerate(rules, 1):
        with _output.progress_bar(f"{number}/{len(rules)} {escape_unprintable(text)}") as progress:
            replays.append((text, replay_with_progress(rule, log.norms, progress)))
    evidence = monitor.evidence() if monitor else _replay_summary.gather_evidence(log)
    summary = _replay_summary.summarize(log, evidence, replays, add_rule_notes=bool(options.rule))

    files = {}
    if options.save_state:
        ((_, replay),) = replays
        files[options.save_state] = f"{_output.to_json(replay.state_dict())}\n".encode()
    if options.plot:
        figure = _replay_plot.draw(log, [replay for _, replay in replays], summary)
        files[options.plot] = _output.encode_figure(figure, options.plot)
    _output.write_files(files)
    if options.json:
        print(_output.to_json(summary))
    else:
        print(_replay_summary.format_summary(log, evidence, summary))
    return 0


def _add_report(commands: _Commands) -> None:
    command = commands.add_parser(
        "report",
        help="say what happened in a guarded or monitored run, and what to change",
        description="Give a verdict on the run that a guard or a monitor recorded, and list its "
        "events and the layers that are to blame.",
        epilog="No code in a checkpoint is run, and no tensor is loaded.",
    )
    command.add_argument(
        "path",
        metavar="PATH",
        help="a monitor's state as JSON, trainer_state.json, a Lightning checkpoint or other "
        "file from torch.save, or a .keras or .weights.h5 file; a checkpoint's or run's folder, "
        "also Orbax's; or - for standard input",
    )
    _add_output_options(command)
    command.set_defaults(run=_run_report)


def _run_report(options: argparse.Namespace) -> int:
    _output.check_plot(options.plot)
    saved = read_monitors(options.path)
    summaries = [summarize_monitor(monitor) for monitor in saved.monitors]
    report = {"source": saved.source, "monitors": summaries, "notes": saved.notes}
    if options.plot:
        _output.check_targets([options.plot], saved.files)
        picture = _output.encode_figure(_report_plot.draw(saved), options.plot)
        _output.write_files({options.plot: picture})
    print(_output.to_json(report) if options.json else format_report(report))
    return 0


def _add_info(commands: _Commands) -> None:
    command = commands.add_parser(
        "info",
        help="describe this installation, for a bug report",
        description="Print the versions of clipcore, Python and the frameworks that are "
        "installed, and the kernel that clips PyTorch's gradients on a CPU.",
    )
    command.set_defaults(run=_run_info)


def _run_info(options: argparse.Namespace) -> int:
    facts = {
        "clipcore": f"{__version__} in {Path(__file__).parents[1]}",
        "Python": f"{platform.python_version()} ({platform.python_implementation()})",
        "Platform": platform.platform(),
    }
    # Versions come from the metadata, as an import takes seconds and may be the thing that fails.
    for names in _PACKAGES:
        for name in names:
            with contextlib.suppress(metadata.PackageNotFoundError):
                facts[name] = str(metadata.version(name))
    if "torch" in facts:
        try:  # The adapter chooses its kernel when it loads, so this import cannot be avoided.
            facts["CPU kernel"] = import_module("clipcore_torch._compute._native").describe()
        except Exception as error:  # A broken installation is what this command is for.
            facts["CPU kernel"] = f"unknown, as clipcore_torch fails to import: {error!r}"
    if missing := [names[0] for names in _PACKAGES if facts.keys().isdisjoint(names)]:
        facts["Not found"] = ", ".join(missing)
    width = max(map(len, facts)) + 2
    for name, value in facts.items():
        print(f"{name:<{width}}{escape_unprintable(value)}")
    return 0
