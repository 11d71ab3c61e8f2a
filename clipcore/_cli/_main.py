"""The command line: arguments in, a report or one line of error out."""

import argparse
import contextlib
import io
import json
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from clipcore._cli import _info, _output, _plot, _report_plot
from clipcore._cli._json import json_pieces
from clipcore._cli._monitored_log import log_to_replay
from clipcore._cli._monitors import read_monitors
from clipcore._cli._progress import progress_bar
from clipcore._cli._summary import summarize
from clipcore._cli._text import render
from clipcore._cli._trace import Trace, trace
from clipcore._errors import ClipWarning, printable
from clipcore._replay import Replay, check_replayable, replay_with_progress
from clipcore._report import _text as _report_text
from clipcore._report._summary import summary_of
from clipcore._rules._rule import PRESETS, Rule
from clipcore._rules._text import parse_rule
from clipcore._version import __version__


def default_rules() -> list[str]:
    """A fixed limit, and each preset that needs no argument and only the global norm."""
    texts = ["clip_norm(1.0)"]
    for name, preset in sorted(PRESETS.items()):
        with contextlib.suppress(TypeError, ValueError):
            check_replayable(preset())
            if name != "no_op":
                texts.append(f"{name}()")
    return texts


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="clipcore", description="Gradient clipping that picks its own threshold."
    )
    top.add_argument("--version", action="version", version=f"clipcore {__version__}")
    commands = top.add_subparsers(dest="command", required=True)
    replay = commands.add_parser(
        "replay",
        help="try clipping rules on a training log",
        description="Try clipping rules on the gradient norms in a training log.",
        epilog="The norms must be from before clipping. A replay cannot show how training would "
        "have changed.",
    )
    replay.add_argument(
        "log",
        metavar="LOG",
        help="trainer_state.json, CSV, TSV, JSON Lines, TensorBoard events, console text or one "
        "number a line, up to 1 GB; a monitor's state, or a checkpoint with one; a checkpoint's or "
        "run's folder; or - for standard input",
    )
    replay.add_argument(
        "--rule",
        action="append",
        help=f'such as "zclip(z_thresh=3)"; repeat it to compare. Default: '
        f"{', '.join(default_rules())}",
    )
    replay.add_argument("--column", metavar="NAME", help="the column or field with the norm")
    _add_outputs(replay)
    replay.add_argument(
        "--save-state",
        metavar="FILE",
        type=Path,
        help="write the one --rule's state as JSON, for load_state_dict",
    )
    replay.set_defaults(run=_replay)
    report = commands.add_parser(
        "report",
        help="say what happened in a run, and what to change",
        description="Give a verdict on the run that a guard or a monitor recorded, and list its "
        "events and the layers that are to blame.",
        epilog="No code in a checkpoint is run, and no tensor is loaded.",
    )
    report.add_argument(
        "path",
        metavar="PATH",
        help="a monitor's state as JSON, trainer_state.json, a Lightning checkpoint or other "
        "file from torch.save, or a .keras or .weights.h5 file; a checkpoint's or run's folder, "
        "also Orbax's; or - for standard input",
    )
    _add_outputs(report)
    report.set_defaults(run=_report_events)
    info = commands.add_parser(
        "info",
        help="describe this installation, for a bug report",
        description="Print the versions of clipcore, Python and the frameworks that are "
        "installed, and the kernel that clips PyTorch's gradients on a CPU.",
    )
    info.set_defaults(run=lambda _: [_info.render()])
    return top


def _add_outputs(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--plot", metavar="FILE", type=Path, help="draw a .png, .svg, .pdf or .jpg picture"
    )
    command.add_argument("--json", action="store_true", help="print the report as JSON")


def _report_events(options: argparse.Namespace) -> Iterable[str]:
    if options.plot:
        _plot.check_plot(options.plot)
    saved = read_monitors(options.path)
    monitors = [summary_of(monitor) for monitor in saved.monitors]
    report = {"source": saved.source, "monitors": monitors, "notes": saved.notes}
    if options.plot:
        _output.check_targets([options.plot], saved.files)
        _output.write_all({options.plot: _plot.picture(_report_plot.draw(saved), options.plot)})
    return json_pieces(report) if options.json else [_report_text.render(report)]


def _check_rule(rule: Rule) -> None:
    try:
        check_replayable(rule)
    except ValueError as error:
        hint = "; spike_guard() is step_guard() without it" * bool(rule._unbound().needs.update)
        raise ValueError(f"{error}{hint}") from None


def _replay(options: argparse.Namespace) -> Iterable[str]:
    if options.save_state and len(options.rule or ()) != 1:
        raise ValueError("--save-state needs exactly one --rule, whose state it saves")
    rules = [(" ".join(text.split()), parse_rule(text)) for text in options.rule or default_rules()]
    for _, rule in rules:
        _check_rule(rule)
    if options.plot:
        _plot.check_plot(options.plot)
    log, monitor = log_to_replay(options.log, options.column)
    _output.check_targets(filter(None, [options.plot, options.save_state]), log.files)

    files: dict[Path, bytes] = {}
    traces: list[Trace] = []

    def run(number: int, text: str, rule: Rule) -> tuple[str, Replay]:
        with progress_bar(f"{number}/{len(rules)} {printable(text)}") as progress:
            replay = replay_with_progress(rule, log.norms, progress)
        if options.save_state:
            state = json.dumps(replay.state_dict(), indent=2, allow_nan=False)
            files[options.save_state] = state.encode() + b"\n"
        if options.plot:
            traces.append(trace(log, replay))
        return text, replay

    replays = (run(number, *rule) for number, rule in enumerate(rules, 1))
    summary = summarize(log, replays, monitor, are_rules_chosen=bool(options.rule))
    if options.plot:
        files[options.plot] = _plot.picture(_plot.draw(log, traces, summary), options.plot)
    _output.write_all(files)
    return json_pieces(summary) if options.json else [render(log, summary)]


def _tell(kind: str, message: object) -> None:
    print(f"clipcore: {kind}: {printable(str(message))}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    if isinstance(
        sys.stdout, io.TextIOWrapper
    ):  # A log's names may not fit the console's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", ClipWarning)
            warnings.showwarning = lambda message, *_, **__: _tell("warning", message)
            sys.stdout.writelines(options.run(options))
            print(flush=True)
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, FloatingPointError, OSError) as error:
        _tell("error", error)
        return 2
    except MemoryError:
        hint = "; pass only the lines of the log that have a norm" * (options.command == "replay")
        _tell("error", f"out of memory{hint}")
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
