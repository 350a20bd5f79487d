"""The command line."""

import argparse
import importlib
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from paddle_tp import __version__
from paddle_tp._overrides.mkl import use_full_speed
from paddle_tp._requirements import PaddleMissingError, require_paddle
from paddle_tp._tools.launch import CommandError
from paddle_tp.cli.limits import refuse_oversized


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, got {text!r}")
    if int(text) > sys.maxsize:
        raise argparse.ArgumentTypeError(f"must be at most {sys.maxsize}, got {text}")
    return int(text)


def eval_logits(text: str) -> bool | str:
    choices: dict[str, bool | str] = {"true": True, "false": False, "ids": "ids"}
    if text.lower() not in choices:
        raise argparse.ArgumentTypeError(f"must be true, false or ids, got {text!r}")
    return choices[text.lower()]


def probability(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError(f"must be above 0 and below 1, got {text!r}")
    return float(text)


class CommandLine(argparse.Action):
    """Stores the words of another program's command line, which may follow a `--`."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        words = values[1:] if values[:1] == ["--"] else values
        if not words:
            parser.error("a command to run is required")
        setattr(namespace, self.dest, words)


def parser() -> argparse.ArgumentParser:
    main = argparse.ArgumentParser("paddle-tp", description="Tensor-parallel ops for PaddlePaddle.")
    main.add_argument("--version", action="version", version=__version__)
    commands = main.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    demo = command("demo", "train a small GPT on ranks that this command starts")
    demo.add_argument("--text", metavar="FILE", help="default: Python's own documentation")
    demo.add_argument("--encoding", metavar="NAME", help="of the text; default: detected")
    demo.add_argument("--steps", type=positive, default=100, metavar="N", help="of this run (100)")
    demo.add_argument("--layout", choices=["1d", "sequence", "2d", "3d"], default="1d")
    demo.add_argument(
        "--tensor",
        type=positive,
        metavar="T",
        help="tensor-parallel ranks (2; 4 for 2d; 8 for 3d; 1 for 1d with --pipeline or --data)",
    )
    demo.add_argument("--pipeline", type=positive, default=1, metavar="P", help="stages (1)")
    demo.add_argument(
        "--interleave", type=positive, default=1, metavar="K", help="chunks a stage (1)"
    )
    demo.add_argument("--data", type=positive, default=1, metavar="D", help="data replicas (1)")
    demo.add_argument("--save", metavar="DIR", help="write a checkpoint at the end")
    demo.add_argument("--resume", metavar="DIR", help="go on from a checkpoint of any layout")

    check = command("check", "compare the head, layers and pipelines with dense references")
    check.epilog = "With neither degree, each is 2 as far as the devices allow."
    check.add_argument("--tensor", type=positive, metavar="T", help="tensor-parallel ranks (1)")
    check.add_argument("--pipeline", type=positive, metavar="P", help="stages (1)")

    bench = command("bench", "measure time and peak memory beside the floor and unfused Paddle")
    for name, default in (("tokens", 2048), ("hidden", 576), ("vocab", 49152)):
        bench.add_argument(f"--{name}", type=positive, default=default, help=f"({default})")
    dtypes = ["float32", "float64", "bfloat16", "float16"]
    bench.add_argument("--dtype", choices=dtypes, default="float32")
    for each in (demo, check, bench):
        each.add_argument("--json", action="store_true", help="end with one line of JSON")

    run = command("run", "run a training command with the head of every Trainer's model fused")
    run.usage = "%(prog)s [--eval-logits true|false|ids] [--sparse-grad P] [--metrics] COMMAND..."
    run.add_argument(
        "--eval-logits",
        type=eval_logits,
        default=True,
        metavar="true|false|ids",
        help="what evaluation gets: the logits, nothing, or the most likely ids (true)",
    )
    run.add_argument(
        "--sparse-grad",
        type=probability,
        metavar="P",
        help="sample the gradient of probabilities below P (off)",
    )
    run.add_argument("--metrics", action="store_true", help="log token accuracy and entropy")
    run.add_argument(
        "argv",
        nargs=argparse.REMAINDER,
        action=CommandLine,
        metavar="COMMAND...",
        help="the program and its own arguments",
    )
    return main


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    use_full_speed()
    try:
        if arguments.command != "run":  # which leaves Paddle and signals to the user's program
            warnings.filterwarnings("ignore", "No ccache found")  # Paddle's, of no concern here
            _unwind_on(signal.SIGTERM, signal.SIGHUP)
            refuse_oversized(arguments)
            require_paddle()
        return importlib.import_module(f"paddle_tp.cli.{arguments.command}").run(arguments)
    except (CommandError, PaddleMissingError) as error:
        print(f"paddle-tp: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _unwind_on(*numbers: signal.Signals) -> None:
    """So that temporary files are removed. A signal that is ignored, as by `nohup`, stays so."""
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
