"""The peak memory of an exported scorer, beyond the loaded model, in fresh processes."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from paddle_tp._tools.launch import Report, launch
from paddle_tp._tools.measure import MIB, Problem, Workload, measure

TOKENS, HIDDEN, VOCAB = 8192, 576, 49152


def export(settings: dict[str, Any], report: Report) -> None:
    import paddle

    import paddle_tp as tp

    class Scorer(paddle.nn.Layer):
        def __init__(self, weight: np.ndarray) -> None:
            super().__init__()
            self.head = tp.nn.ParallelLMHead(HIDDEN, VOCAB)
            self.head.weight.set_value(weight.T.copy())

        def forward(self, hidden: Any, labels: Any) -> Any:
            return self.head.log_probs(hidden, labels).log_probs

    problem = Problem.random(TOKENS, HIDDEN, VOCAB)
    scorer, spec = Scorer(problem.weight), paddle.static.InputSpec
    eager = scorer(paddle.to_tensor(problem.hidden), paddle.to_tensor(problem.labels)).numpy()
    np.savez(settings["prefix"], hidden=problem.hidden, labels=problem.labels, eager=eager)
    specs = [spec([None, HIDDEN], "float32", "hidden"), spec([None], "int64", "labels")]
    paddle.jit.save(scorer, settings["prefix"], specs)


def score(settings: dict[str, Any], report: Report) -> None:
    import paddle
    from paddle import inference

    prefix, outputs = settings["prefix"], []
    data = np.load(f"{prefix}.npz")
    inputs = [paddle.to_tensor(data[name]) for name in ("hidden", "labels")]
    if settings["way"] == "jit.load":
        loaded = paddle.jit.load(prefix)
        step = Workload(lambda: outputs.append(loaded(*inputs)), 0)
    else:
        predictor = inference.create_predictor(
            inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
        )
        step = Workload(lambda: outputs.extend(predictor.run(inputs)), 0)
    result = measure(step, 1)
    report(result | {"error": float(np.abs(outputs[0].numpy() - data["eager"]).max())})


def main() -> None:
    logits, here = TOKENS * VOCAB * 4 / MIB, str(Path(__file__).parent)
    print(f"| Run by | Extra peak MiB | Of the logits' {logits:.0f} MiB | Largest error |")
    print("|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        settings = {"prefix": f"{folder}/scorer"}
        launch("benchmark_export:export", settings, 1, path=here)
        for way in ("jit.load", "paddle.inference"):
            row: dict[str, Any] = {}
            launch("benchmark_export:score", settings | {"way": way}, 1, row.update, path=here)
            memory = row["extra_mib"]
            print(f"| `{way}` | {memory:.0f} | {memory / logits:.0%} | {row['error']:.0e} |")


if __name__ == "__main__":
    main()
