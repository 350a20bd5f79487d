"""The `paddle-tp` command, in the process that runs the test, where Paddle is imported already."""

import contextlib
import io
import json
from dataclasses import dataclass
from unittest import mock

from paddle_tp.cli.main import main


@dataclass(frozen=True)
class Finished:
    status: int
    output: str
    errors: str

    @property
    def json(self):
        return json.loads(self.output.splitlines()[-1])


def paddle_tp(*arguments):
    output, errors = io.StringIO(), io.StringIO()
    with (
        mock.patch("signal.signal"),  # pytest keeps its handlers
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(errors),
    ):
        status = main(list(map(str, arguments)))
    return Finished(status, output.getvalue(), errors.getvalue())
