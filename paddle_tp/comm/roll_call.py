"""A quick error where only some ranks make a call that needs them all."""

import time

from paddle_tp._paddle.groups import Group, default_store
from paddle_tp.comm.agreement import checksum

SECONDS = 50.0


def roll_call(group: Group | None, call: str, claim: str | None = None) -> bool:
    """Wait until every rank of `group` has come to `call`, or raise RuntimeError.

    A collective would wait for half an hour, or pair up with the others' next one. This counts
    arrivals in the job's key-value store instead, and a rank that gives up takes its arrival back,
    so the group stays usable. Returns whether no other rank came with the same `claim`.
    """
    if group is None:
        return True
    store, key = default_store(), f"paddle_tp/{call}/{checksum(repr(group.ranks).encode())}"
    # A claim counts before its rank does, so that all of them are in once the roll is complete.
    claims = f"{key}/{store.add(key, 0) // group.nranks}/{checksum(repr(claim).encode())}"
    store.add(claims, 1)
    complete = ((store.add(key, 1) - 1) // group.nranks + 1) * group.nranks
    deadline, pause = time.monotonic() + SECONDS, 1e-4
    while store.add(key, 0) < complete:
        if time.monotonic() > deadline:
            if (absent := complete - store.add(key, -1) - 1) > 0:
                store.add(claims, -1)
                raise RuntimeError(
                    f"Each of ranks {group.ranks} holds a part of the model and must call {call}, "
                    f"but {absent} did not within {SECONDS:g} seconds. Do not put the call under "
                    "a test of the rank."
                )
            store.add(key, 1)  # the last one came just then
        time.sleep(pause := min(2 * pause, 0.1))
    return claim is None or store.add(claims, 0) == 1
