"""The demo's training loop, as each rank runs it."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

import paddle_tp as tp
from paddle_tp import nn, pipeline
from paddle_tp._paddle.modes import device_type
from paddle_tp._tools.launch import CommandError, Report
from paddle_tp.cli.demo import gpt
from paddle_tp.cli.demo.text import Corpus
from paddle_tp.comm import traffic
from paddle_tp.kernels.select import select_backend

SAMPLES, EVALUATION_BATCHES = 16, 2
MAX_NORM = 1.0
CHUNK_SIZE = 128  # a quarter of a batch; the default would take so small a batch whole


def job(settings: dict[str, Any], report: Report) -> None:
    hybrid = tp.init(**settings["degrees"])
    corpus = Corpus(np.load(settings["ids"], mmap_mode="r"), settings["vocab"])
    model = gpt.build(corpus.vocab, settings["layout"], settings["interleave"])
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
        ids = corpus.batch(step, SAMPLES, gpt.CONTEXT + 1, held_out)[own]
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
        report({"loss": loss, "grad_norm": float(norm)})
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
