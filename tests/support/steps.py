"""Batches, training steps and their comparison, for either library."""

import contextlib
import re
import warnings

import numpy as np
import paddle

import paddle_tp as tp
from paddle_tp._tree import leaves

VOCAB, HIDDEN, LENGTH = 46, 32, 8
TOLERANCE = 2e-5  # of the largest expected entry


def randomise(model, seed=0):
    """Weights large enough that the softmax is far from uniform. Shards differ by rank."""
    rank = paddle.distributed.get_rank()
    for index, parameter in enumerate(model.parameters()):
        rng = np.random.default_rng([seed, index, rank if parameter.is_distributed else 0])
        values = rng.normal(float(parameter.ndim == 1) / 2, 0.15, parameter.shape)
        parameter.set_value(paddle.to_tensor(values.astype("float32")).astype(parameter.dtype))
    model.train()
    return model


def examples(count, seed=0, ignore_index=-100):
    """Each has another number of labels that count."""
    rng, rows = np.random.default_rng(seed), []
    for index in range(count):
        ids, labels = rng.integers(1, VOCAB, (2, LENGTH))
        labels[: (1, 6, 0, 4, 7)[index % 5]] = ignore_index
        rows.append({"input_ids": ids, "labels": labels})
    return rows


def collate(rows):
    return {key: paddle.to_tensor(np.stack([row[key] for row in rows])) for key in rows[0]}


def batch(size=3, **keywords):
    return collate(examples(size, **keywords))


def loss_of(output):
    if isinstance(output, paddle.Tensor):
        return output
    return output["loss"] if isinstance(output, dict) else output[0]


def gradients(model, loss):
    model.clear_gradients(False)
    loss.backward()
    found = {name: p.grad.numpy() for name, p in model.named_parameters() if p.grad is not None}
    model.clear_gradients(False)
    assert found
    return {"loss": loss.numpy().reshape([]), **found}


def step(model, inputs, **keywords):
    return gradients(model, loss_of(model(**inputs, **keywords)))


def weights(model):
    return {name: parameter.numpy() for name, parameter in model.named_parameters()}


def assert_same(actual, expected, tolerance=TOLERANCE):
    assert actual.keys() == expected.keys()
    # Some gradients, such as a key bias's, are 0 but for the rounding of far larger terms.
    floor = 1e-2 * max(np.abs(value).max() for name, value in expected.items() if name != "loss")
    for name, value in expected.items():
        assert np.isfinite(value).all(), name
        size = max(np.abs(value).max(), floor)
        np.testing.assert_allclose(actual[name], value, 0, tolerance * size, err_msg=name)


@contextlib.contextmanager
def patched(model=None, **keywords):
    handle = tp.patch(model, **keywords)
    try:
        yield handle
    finally:
        handle.undo()


@contextlib.contextmanager
def patched_trainers(**keywords):
    handle = tp.patch_trainers(**keywords)
    try:
        yield handle
    finally:
        handle.undo()


@contextlib.contextmanager
def no_logits(head):
    """Fails unless the head runs, and its logits are never made."""
    seen = []

    def note(layer, inputs, output):
        """Logits that a hook keeps become real, so this keeps only their record."""
        if not (isinstance(output, tuple) and len(output) == 4):  # PaddleFormers' factors
            seen.extend(getattr(z, "_node", None) for z in leaves(output, paddle.is_tensor))
        ran.append(True)

    ran, hook = [], head.register_forward_post_hook(note)
    try:
        yield
    finally:
        hook.remove()
    assert ran and all(node is not None and node.factors is not None for node in seen)


@contextlib.contextmanager
def wholly_fused(model, **keywords):
    """Patches the model, and fails unless it fuses every loss without a warning."""
    with patched(model, **keywords) as handle, warnings.catch_warnings():
        warnings.filterwarnings("error", "paddle_tp.patch")
        yield handle
    assert re.search(r": ([1-9]\d*) of \1 losses were fused$", str(handle)), handle


def assert_patch_matches(model, inputs, **keywords):
    """The loss and all gradients are the stock model's, and `undo` leaves no trace."""
    layers = model.sublayers(include_self=True)
    expected = step(model, inputs, **keywords)
    attributes = [set(vars(layer)) for layer in layers]
    state = {name: id(value) for name, value in model.state_dict().items()}
    with wholly_fused(model):
        assert_same(step(model, inputs, **keywords), expected)
        assert {name: id(value) for name, value in model.state_dict().items()} == state
    assert [set(vars(layer)) for layer in layers] == attributes
    assert_same(step(model, inputs, **keywords), expected, tolerance=0)


def make_trainer(library, model, rows, folder, size=2, accumulate=1, steps=3, **arguments):
    """Plain SGD over `rows` in their order, so that a weight's change shows its gradient."""

    class InOrder(library.Trainer):
        def _get_train_sampler(self):
            return paddle.io.DistributedBatchSampler(
                rows, size, self.args.dataset_world_size, self.args.dataset_rank
            )

    args = library.TrainingArguments(
        output_dir=str(folder),
        device="cpu",
        per_device_train_batch_size=size,
        per_device_eval_batch_size=size,
        gradient_accumulation_steps=accumulate,
        max_steps=steps,
        logging_steps=1,
        save_strategy="no",
        report_to=["none"],
        disable_tqdm=True,
        **arguments,
    )
    schedule = paddle.optimizer.lr.ExponentialDecay(0.1, 0.9)
    optimizer = paddle.optimizer.SGD(schedule, model.parameters())
    return InOrder(
        model=model,
        args=args,
        train_dataset=rows,
        data_collator=collate,
        optimizers=(optimizer, schedule),
    )


def train(trainer):
    """Each step's loss, and how far each weight moved."""
    before, logs = weights(trainer.model), []

    def record(entries, **unused):
        logs.append(entries)
        trainer.control.should_log = False

    trainer.log = record
    trainer.train()
    losses = [entry["loss"] for entry in logs if "loss" in entry]
    assert len(losses) == trainer.args.max_steps
    moved = {name: value - before[name] for name, value in weights(trainer.model).items()}
    return {"loss": np.array(losses), **moved}


# A weight near 1 is rounded by 6e-8 in each step, and moves by as little as 1e-3.
TRAINED = 2e-4
