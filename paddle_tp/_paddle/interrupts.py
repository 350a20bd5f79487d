"""Ctrl-C during a backward pass.

Plain ops run no Python in backward, so the KeyboardInterrupt comes when the pass has ended. Ours
do, and Paddle turns whatever they raise into an OSError, with the other ranks left in a collective.
So the signal waits for the end of the pass here too.
"""

import _thread
import signal
import threading
import traceback
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from paddle.base import core


def hold_interrupts(pressed: bool = False) -> None:
    """Until the running backward pass ends. With `pressed`, one has come already."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        return
    if not isinstance(handler, _Hold):
        signal.signal(signal.SIGINT, handler := _Hold(handler))
        core.eager._add_backward_final_hook(handler.release)
        # This hook runs no bytecode, so Python acts on the signal only once Paddle has returned.
        core.eager._add_backward_final_hook(
            partial(list, map(_thread.interrupt_main, handler.held))
        )
    if pressed:
        handler.held.append(signal.SIGINT)


class _Hold:
    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self.handler = handler
        self.held: list[Any] = []

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # A pass that fails runs no final hooks, and only the stack tells that it is over.
        callers = {caller.f_code.co_name for caller, _ in traceback.walk_stack(frame)}
        if callers & {"backward", "grad"} and not self.held:
            self.held.append(number)
            return
        self.held.clear()  # a second Ctrl-C does not wait
        self.release()
        self.handler(number, frame)

    def release(self) -> None:
        handler = self.handler
        if signal.getsignal(signal.SIGINT) is self:
            signal.signal(signal.SIGINT, handler)
