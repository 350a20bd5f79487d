"""A POSIX process group whose members cannot outlive the process that made it.

The group's leader is a guard that waits on a pipe from that process. However the process ends,
SIGKILL included, the pipe closes, and the guard kills the group. The members need not cooperate,
so this also ends a rank that is blocked inside a collective.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

_GUARD = """\
import os, shutil, signal, sys
os.setpgid(0, 0)
os.close(1)
try:
    os.read(0, 1)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
finally:
    os.killpg(0, signal.SIGKILL)
"""


@dataclass(frozen=True)
class GuardedGroup:
    id: int
    members: list[subprocess.Popen[bytes]] = field(default_factory=list)

    def start(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        """The program must begin with `os.setpgid(0, id)`, which fails once the group is gone."""
        with log.open("wb") as output:
            self.members.append(
                subprocess.Popen(
                    command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
                )
            )


@contextlib.contextmanager
def guarded_group(scratch: str) -> Iterator[GuardedGroup]:
    """Kills the group on the way out. If this process dies, the guard also removes `scratch`."""
    command = [sys.executable, "-I", "-S", "-c", _GUARD, scratch]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as guard:
        group = GuardedGroup(guard.pid)
        try:
            assert guard.stdout is not None
            guard.stdout.read()  # the guard closes it once the group exists
            yield group
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group.id, signal.SIGKILL)
            for member in group.members:
                member.kill()  # in case it had not joined yet
                member.wait()
