"""`paddle-tp run`: a command, with `patch_trainers` in force in every Python that it starts."""

import argparse
import json
import os
import signal
import sys
from pathlib import Path

from paddle_tp._tools.launch import CommandError
from paddle_tp.fuse import site


def run(arguments: argparse.Namespace) -> int:
    """This process becomes the command, so its output, signals and exit status are its own."""
    options = {name: getattr(arguments, name) for name in ("eval_logits", "sparse_grad", "metrics")}
    paths = [str(Path(site.__file__).parent), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        site.OPTIONS: json.dumps(options),
        site.COMMAND: str(os.getpid()),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    sys.stdout.flush()
    try:
        os.execvpe(arguments.argv[0], arguments.argv, environment)
    except OSError as error:
        raise CommandError(f"Cannot run {arguments.argv[0]}: {error.strerror}.") from None
