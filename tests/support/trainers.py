"""A library's Trainer on a split model: what it saves, and how it resumes."""

import numpy as np
import paddle

import paddle_tp as tp
from support.steps import collate, examples
from support.training import from_all


def trainer_of(library, model, folder, **arguments):
    """Four steps of the Trainer's own AdamW, with a checkpoint after the second."""
    settings = {"per_device_train_batch_size": 2, "max_steps": 4, "learning_rate": 0.02}
    settings |= {"logging_steps": 1, "save_steps": 2, "report_to": ["none"], "disable_tqdm": True}
    args = library.TrainingArguments(str(folder), device="cpu", **settings | arguments)
    return library.Trainer(model=model, args=args, train_dataset=examples(8), data_collator=collate)


def dense_arrays(model):
    return {name: x.numpy() for name, x in tp.nn.dense_state_dict(model).items()}


def assert_resumes(library, build, folder, **arguments):
    """A fresh model ends with the weights of the run that went on. Returns that run's Trainer."""
    with paddle.utils.unique_name.guard():  # as in a new process: optimizers go by those names
        whole = trainer_of(library, build(), folder / "whole", **arguments)
        start = dense_arrays(whole.model)
        whole.train()
    from_all(None)
    expected = dense_arrays(whole.model)
    with paddle.utils.unique_name.guard():
        for x in (fresh := build()).parameters():
            if x.trainable:
                x.set_value(paddle.full_like(x, 0.5))
        resumed = trainer_of(library, fresh, folder / "resumed", **arguments)
        resumed.train(str(folder / "whole" / "checkpoint-2"))
    assert max(np.abs(expected[name] - x).max() for name, x in start.items()) > 0.01
    np.testing.assert_equal(dense_arrays(fresh), expected)
    return whole


def assert_same_weights(loaded, model):
    np.testing.assert_equal(dense_arrays(loaded), dense_arrays(model))
