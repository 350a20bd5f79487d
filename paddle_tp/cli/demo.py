"""`paddle-tp demo`: trains the small GPT on a text, on ranks that it starts."""

import json
import math
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from tqdm import tqdm

import paddle_tp as tp
from paddle_tp import nn, pipeline
from paddle_tp._paddle import devices
from paddle_tp._paddle.modes import device_type
from paddle_tp._paddle.tensors import to_host
from paddle_tp._tools.launch import CommandError, Report, launch
from paddle_tp.cli import limits
from paddle_tp.cli.corpus import Corpus, read_text
from paddle_tp.cli.model import BLOCKS, CONTEXT, GRID_AXES, HEADS, Config, pipelined
from paddle_tp.comm import traffic
from paddle_tp.comm.grid import grid_side
from paddle_tp.kernels.select import select_backend
from paddle_tp.state.folder import read_index

SAMPLES, EVALUATION_BATCHES = 16, 2
MAX_NORM = 1.0
CHUNK_SIZE = 128  # a quarter of a batch; the default would take so small a batch whole


def run(arguments: Namespace) -> int:
    settings = settings_of(arguments)
    degrees = settings["degrees"]
    ranks = limits.check_ranks(math.prod(degrees.values()), devices.device_count())
    corpus = Corpus.of(read_text(arguments.text, arguments.encoding))
    _check_folders(arguments.resume, arguments.save, corpus)
    settings["vocab"] = corpus.vocab
    steps: list[dict[str, Any]] = []
    finals: dict[int, dict[str, Any]] = {}

    def on_event(event: dict[str, Any]) -> None:
        if "summary" in event:
            finals[event["rank"]] = event
        elif event["rank"] == 0:
            steps.append(event)
            bar.set_postfix(loss=f"{event['loss']:.3f}", refresh=False)
            bar.update()

    title = f"training on {ranks} rank{'s' * (ranks > 1)}"
    with tempfile.TemporaryDirectory() as folder, tqdm(desc=title, total=arguments.steps) as bar:
        np.save(ids := Path(folder) / "ids.npy", corpus.ids)
        launch("paddle_tp.cli.demo:job", settings | {"ids": str(ids)}, ranks, on_event)
    result = {
        "losses": [step["loss"] for step in steps],
        "grad_norms": [step["grad_norm"] for step in steps],
        **finals[0]["summary"],
        "layout": arguments.layout,
        **degrees,
        "vocab_size": corpus.vocab,
        "ranks": [
            {name: finals[rank][name] for name in ("rank", "parameters", "bytes_sent")}
            for rank in range(ranks)
        ],
    }
    print(json.dumps(result) if arguments.json else _summary(result))
    return 0


def settings_of(arguments: Namespace) -> dict[str, Any]:
    degrees, names = _degrees(arguments), ("layout", "interleave", "steps", "resume", "save")
    settings = {name: getattr(arguments, name) for name in names}
    return settings | {"degrees": degrees, "micro_batches": _micro_batches(arguments, **degrees)}


def _degrees(arguments: Namespace) -> dict[str, int]:
    tensor = arguments.tensor
    if tensor is None and arguments.layout in GRID_AXES:
        tensor = 2 ** GRID_AXES[arguments.layout]
    elif tensor is None:
        others_chosen = arguments.pipeline * arguments.data > 1 and arguments.layout == "1d"
        tensor = 1 if others_chosen else min(devices.device_count() or 2, 2)
    return {"tensor": tensor, "pipeline": arguments.pipeline, "data": arguments.data}


def _micro_batches(arguments: Namespace, tensor: int, pipeline: int, data: int) -> int:
    """Two for each stage, as far as the batch allows. Refuses a layout that does not fit."""
    token_parts, chunks = 1, pipeline * arguments.interleave
    if axes := GRID_AXES.get(arguments.layout):
        try:
            side = grid_side(tensor, axes)
        except ValueError as error:
            raise CommandError(f"--layout {arguments.layout}: {error}") from None
        if HEADS % side:
            raise CommandError(
                f"A grid of side {side} cannot share {HEADS} attention heads evenly."
            )
        token_parts = side ** (axes - 1)
    elif tensor > HEADS:
        raise CommandError(f"--tensor {tensor} is more than the model's {HEADS} attention heads.")
    if arguments.interleave > 1 and pipeline < 3:
        raise CommandError(f"--interleave needs at least 3 stages, and --pipeline is {pipeline}.")
    if BLOCKS % chunks:
        raise CommandError(
            f"The model's {BLOCKS} blocks cannot be divided evenly into {chunks} parts "
            f"(--pipeline {pipeline}, --interleave {arguments.interleave})."
        )
    least = pipeline if arguments.interleave > 1 else 1
    for count in range(2 * pipeline if pipeline > 1 else 1, 0, -least):
        if SAMPLES % (data * token_parts * count) == 0:
            return count
    raise CommandError(
        f"A batch's {SAMPLES} samples cannot be divided evenly into {data * token_parts * least} "
        f"parts (--data {data}, {token_parts} on the grid, {least} micro-batches)."
    )


def _check_folders(resume: str | None, save: str | None, corpus: Corpus) -> None:
    """Before the ranks start, so that no training is lost to a wrong path."""
    if resume is not None:
        try:
            extra = read_index(Path(resume))["extra"]
        except ValueError as error:
            raise CommandError(f"Cannot resume: {error}") from None
        if extra.get("text") != corpus.checksum:
            raise CommandError(f"{resume} was not trained on this text. Pass the same --text.")
    if save is not None:
        try:
            Path(save).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=save).close()
        except OSError as error:
            raise CommandError(f"Cannot save into {save}: {error.strerror}.") from None


def _summary(result: dict[str, Any]) -> str:
    losses = result["losses"]
    lines = [
        f"Loss {losses[0]:.3f} -> {losses[-1]:.3f} in {len(losses)} steps, on the "
        f"{result['backend']} back end.",
        f"Held-out loss {result['eval_loss']:.3f}, accuracy {result['eval_accuracy']:.1%}.",
    ]
    for rank in result["ranks"]:
        lines.append(
            f"Rank {rank['rank']}: {rank['parameters']:,} parameters, "
            f"{rank['bytes_sent'] / 2**20:.1f} MiB sent."
        )
    return "\n".join(lines)


def job(settings: dict[str, Any], report: Report) -> None:
    """The training loop, as each rank runs it."""
    hybrid = tp.init(**settings["degrees"])
    corpus = Corpus(np.load(settings["ids"], mmap_mode="r"), settings["vocab"])
    config = Config.of(corpus.vocab, settings["layout"], blocks=BLOCKS)
    model = pipelined(config, settings["interleave"])
    backend = select_backend(None, "float32", device_type()).name
    runner = pipeline.Runner(
        model, settings["micro_batches"], chunk_size=CHUNK_SIZE, backend=backend
    )
    rate = paddle.optimizer.lr.LinearWarmup(2e-3, 10, 2e-4, 2e-3)
    optimizer = paddle.optimizer.AdamW(
        rate, beta2=0.95, epsilon=1e-6, parameters=model.parameters()
    )

    def batch(step: int, held_out: bool = False) -> tuple[Tensor, Tensor]:
        """This data replica's samples: flat ids, and the labels that follow them."""
        own = slice(*tp.shard_range(SAMPLES, hybrid.get_data_parallel_group()))
        ids = corpus.batch(step, SAMPLES, CONTEXT + 1, held_out)[own]
        return paddle.to_tensor(ids[:, :-1].flatten()), paddle.to_tensor(ids[:, 1:].copy())

    first = _resume(settings["resume"], model, optimizer) if settings["resume"] else 0
    last, sent = first + settings["steps"], 0
    for step in range(first, last):
        with traffic.recording() as messages:
            loss = runner.forward_backward(*batch(step))
            norm = nn.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.clear_grad()
        rate.step()
        sent += sum(message.bytes_sent for message in messages)
        report({"loss": loss, "grad_norm": float(to_host(norm))})
    if settings["save"]:
        extra = {"step": last, "text": corpus.checksum}
        nn.save_checkpoint(settings["save"], model, optimizer, extra)

    batches = (runner.evaluate(*batch(i, held_out=True)) for i in range(EVALUATION_BATCHES))
    result = sum(batches, pipeline.Evaluation())
    summary = {"eval_loss": result.loss, "eval_accuracy": result.token_accuracy}
    report(
        {
            "summary": summary | {"backend": backend, "first_step": first},
            "parameters": sum(int(p.size) for p in model.parameters()),
            "bytes_sent": sent,
        }
    )


def _resume(folder: str, model: paddle.nn.Layer, optimizer: Any) -> int:
    try:
        return nn.load_checkpoint(folder, model, optimizer)["step"]
    except ValueError as error:
        raise CommandError(f"Cannot resume: {error}") from None
