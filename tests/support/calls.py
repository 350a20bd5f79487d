"""A log of the native calls that a strict rank makes."""

from paddle import _C_ops

from paddle_tp.comm.gloo.mailboxes import Task


def native_calls(group, monkeypatch):
    """A list that receives the name of each collective on `group`, each kernel, and each "wait"."""
    log, process_group = [], group.process_group

    def note(owner, attribute, name, when=lambda *_: True):
        original = getattr(owner, attribute)

        def noted(*args, **kwargs):
            entries = [*log, name] if when(*args) else list(log)
            result = original(*args, **kwargs)
            log[:] = entries  # without the calls that this one is made of
            return result

        monkeypatch.setattr(owner, attribute, noted)

    for name in ("c_identity", "c_concat"):
        note(_C_ops, name, name)
    for name in ("all_reduce", "broadcast", "reduce"):
        note(process_group, name, name)
    note(process_group, "all_gather_into_tensor", "all_gather")
    note(process_group, "reduce_scatter_tensor", "reduce_scatter")
    note(Task, "wait", "wait", lambda task, *_: task.in_flight)
    return log
