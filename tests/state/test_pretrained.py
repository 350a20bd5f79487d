"""`load_pretrained` and `save_pretrained`, against `transformers` and against bad folders."""

import json
import shutil

import ml_dtypes
import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file, save_file
from tqdm import tqdm

import paddle_tp as tp
from paddle_tp import nn
from paddle_tp.comm import roll_call
from paddle_tp.state import pretrained, weight_files
from support.decoder import Decoder, pipelined
from support.hugging_face import IDS, ask
from support.plain_models import Llama, randomised
from support.training import from_all, on_first_rank, snapshot

INDEX = "model.safetensors.index.json"
RNG = np.random.default_rng(0)
# As `transformers` would store `small()`.
STORED = {
    "table.weight": RNG.normal(size=(11, 4)).astype("float32"),
    "up.weight": RNG.normal(size=(14, 4)).astype("float32"),
    "up.bias": RNG.normal(size=14).astype("float32"),
    "square.weight": RNG.normal(size=(7, 7)).astype("float32"),
}


def small():
    table = nn.VocabParallelEmbedding(11, 4)
    return paddle.nn.Sequential(
        ("table", table),
        ("up", nn.ColumnParallelLinear(4, 14, has_bias=True, parts=2)),
        ("square", nn.RowParallelLinear(7, 7, has_bias=False)),
        ("head", table.tied_head()),
    )


def store(folder, tensors=STORED, many=False, file_format="pt"):
    def files():
        folder.mkdir(parents=True)
        names = {name: f"model-{n}.safetensors" for n, name in enumerate(tensors)}
        for file, own in ({names[k]: {k: v} for k, v in tensors.items()} if many else {}).items():
            save_file(own, folder / file, file_format and {"format": file_format})
        if many:
            (folder / INDEX).write_text(json.dumps({"weight_map": names}))
        else:
            save_file(
                tensors, folder / "model.safetensors", file_format and {"format": file_format}
            )

    on_first_rank(files)
    return folder


def assert_holds(model, expected):
    state = nn.dense_state_dict(model)
    for name, values in expected.items():
        linear = name in ("up.weight", "square.weight")
        np.testing.assert_array_equal(state[name].numpy(), values.T if linear else values, name)


def contents(folder):
    return on_first_rank(lambda: {p.name: p.read_bytes().hex() for p in folder.iterdir()})


@pytest.mark.slow
@pytest.mark.on(1, 2, 3)
@pytest.mark.parametrize("family", ["Qwen2", "Qwen3"])
def test_a_model_goes_from_transformers_through_training_and_back(family, folder):
    (expected,), ids = ask(("write", folder / "hub", family)), paddle.to_tensor(IDS)
    model = tp.parallelize(Decoder(folder / "hub"))
    assert nn.load_pretrained(model, folder / "hub") == ([], [])
    loss = model(ids, ids)
    assert float(loss) == pytest.approx(expected["loss"], abs=2e-5)
    loss.backward()
    paddle.optimizer.SGD(0.1, model.parameters()).step()
    nn.save_pretrained(model, folder / "tuned", max_shard_size=30_000)
    (tuned,) = ask(("run", folder / "tuned"))
    assert tuned["loss"] < expected["loss"] - 0.01
    np.testing.assert_allclose(model.eval()(ids).numpy(), tuned["logits"], atol=2e-5)


@pytest.mark.slow
@pytest.mark.on("tensor2-pipeline2")
@pytest.mark.parametrize("family", ["Qwen2", "Llama"])
def test_a_pipeline_goes_there_and_back_through_rename(family, folder):
    (expected,), ids = ask(("write", folder / "hub", family)), paddle.to_tensor(IDS)
    model, rename = pipelined(folder / "hub")
    nn.load_pretrained(model, folder / "hub", rename=rename)
    runner, optimizer = tp.pipeline.Runner(model, 2), paddle.optimizer.SGD(0.1, model.parameters())
    loss = runner.forward_backward(ids[:, :-1], ids[:, 1:])
    assert float(loss) == pytest.approx(expected["loss"], abs=2e-5)
    optimizer.step()
    nn.save_pretrained(model, folder / "hub", rename=rename)  # beside its config
    (tuned,) = ask(("run", folder / "hub"))
    loss = runner.forward_backward(ids[:, :-1], ids[:, 1:])
    assert float(loss) == pytest.approx(tuned["loss"], abs=2e-5) and loss < expected["loss"] - 0.01


@pytest.mark.on(1, 3, "device2")
def test_folders_as_people_have_them_load(folder):
    twice = STORED | {"head.weight": STORED["table.weight"]}
    by_head = {name: x for name, x in twice.items() if name != "table.weight"}
    native = {k: x.T.copy() if k[:2] in ("up", "sq") else x for k, x in STORED.items()}
    old = STORED | {"layers.0.rotary_emb.inv_freq": np.ones(2, "float32")}
    cases = [
        (STORED, {"many": True}),
        (twice, {}),
        (by_head, {"file_format": None}),
        (old, {}),
        (STORED | {"lm_head.weight": STORED["table.weight"]}, {}),
        (native, {"file_format": "np"}),
        (native, {"file_format": None}),
    ]
    for n, (tensors, options) in enumerate(cases):
        nn.load_pretrained(model := small(), store(folder / str(n), tensors, **options))
        assert_holds(model, STORED)
    for dtype in ("float64", "float16", ml_dtypes.bfloat16):
        rounded = {name: x.astype(dtype) for name, x in STORED.items()}
        nn.load_pretrained(model, str(store(folder / str(np.dtype(dtype)), rounded)))
        assert_holds(model, {name: x.astype("float32") for name, x in rounded.items()})

    def link():  # as in a hub's cache
        (folder / "snapshot").mkdir()
        for path in (folder / "0").iterdir():
            (folder / "snapshot" / path.name).symlink_to(f"../0/{path.name}")

    on_first_rank(link)
    nn.load_pretrained(model, folder / "snapshot")
    assert_holds(model, STORED)
    assert {str(x.place) for x in model.parameters()} == {str(paddle.zeros([1]).place)}


def edit_index(folder, file):
    index = json.loads((folder / INDEX).read_text())
    (folder / INDEX).write_text(json.dumps({"weight_map": index["weight_map"] | {"up.bias": file}}))


def cut(path):
    path.write_bytes(path.read_bytes()[:-4])


@pytest.mark.on(1, 2)
def test_a_bad_folder_raises_on_every_rank_and_changes_nothing(folder):
    last, quantised = "model-3.safetensors", {"quantization_config": {"quant_method": "gptq"}}
    weight, fp8 = STORED["up.weight"], ml_dtypes.float8_e4m3fn
    tensors = {
        r"lacks 1 .*up\.bias": {k: x for k, x in STORED.items() if k != "up.bias"},
        "no place .*extra": STORED | {"extra": weight},
        "no place .*lm_head": STORED | {"lm_head.weight": STORED["table.weight"] + 1},
        r"up\.weight with shape \[12, 4\].*\[14, 4\]": STORED | {"up.weight": weight[:12]},
        r"up\.weight as I8.*Quantised": STORED | {"up.weight": weight.astype("int8")},
        r"up\.weight as F8_E4M3.*Quantised": STORED | {"up.weight": weight.astype(fp8)},
        r'two conventions.*"pt".*up\.weight': STORED | {"up.weight": weight.T.copy()},
        # Only the last rank's rows differ.
        "tied tensor": STORED | {"head.weight": STORED["table.weight"] * (np.c_[:11] < 10)},
    }
    damage = {
        f"{last}: .*No such file": lambda path: (path / last).unlink(),
        last: lambda path: cut(path / last),
        INDEX: lambda path: cut(path / INDEX),
        "holds neither": lambda path: (path / INDEX).unlink(),
        "is not a folder": shutil.rmtree,
        rf"{last}: it lacks up\.bias": lambda path: edit_index(path, last),
        r"up\.bias in \.\./0/.*outside": lambda path: edit_index(path, "../0/model-2.safetensors"),
        "in /.*outside": lambda path: edit_index(path, str(path / "model-2.safetensors")),
        "quantised, by gptq": lambda path: (path / "config.json").write_text(json.dumps(quantised)),
    }
    model = small()
    before = snapshot(model)
    for n, message in enumerate([*tensors, *damage]):
        path = store(folder / str(n), tensors.get(message, STORED), many=True)
        if message in damage:
            on_first_rank(lambda: damage[message](path))  # noqa: B023
        with pytest.raises(ValueError, match=message):
            nn.load_pretrained(model, path)
        assert snapshot(model) == before, message
    square = store(folder / "square", {"weight": STORED["square.weight"]}, file_format=None)
    with pytest.raises(ValueError, match="Nothing tells"):
        nn.load_pretrained(model.square, square)


@pytest.mark.on(2)
def test_only_the_first_rank_shows_progress(folder, group, monkeypatch, capsys):
    monkeypatch.setattr(pretrained, "tqdm", lambda *args, **kw: tqdm(*args, **kw | {"delay": 0}))
    nn.save_pretrained(model := small(), folder)
    nn.load_pretrained(model, folder)
    shown = capsys.readouterr().err
    for verb in ("Saving", "Loading"):
        assert (f"{verb} weights: 100%" in shown) == (group.rank == 0)


@pytest.mark.on(2)
def test_without_strict_the_names_that_do_not_match_are_returned(folder):
    tensors = {k.replace("up.", "wide."): x for k, x in STORED.items()}
    model, rename = small(), {"up.weight": "wide.weight"}
    names = nn.load_pretrained(model, store(folder, tensors), rename=rename, strict=False)
    assert (names.missing, names.unexpected) == (["up.bias"], ["wide.bias"])
    assert_holds(model, STORED | {"up.bias": np.zeros(14)})


@pytest.mark.on(2)
def test_only_the_adapters_of_wrapped_linears_may_be_missing(folder):
    twin = randomised(Llama(extras=True, blocks=1))
    nn.save_pretrained(twin, folder / "all")
    stored = load_file(folder / "all" / "model.safetensors")
    bare = {k.replace(".base.", "."): x for k, x in stored.items() if k[-2:] not in (".a", ".b")}
    model = tp.parallelize(Llama(extras=True, blocks=1))
    missing, _ = nn.load_pretrained(model, store(folder / "bare", bare))
    assert set(missing) == {name for name in stored if name[-2:] in (".a", ".b")}
    for name, x in nn.dense_state_dict(model).items():
        assert np.array_equal(x.numpy(), twin.state_dict()[name].numpy()) != (name in missing)


@pytest.mark.on(1, 3, "device2")
def test_a_save_replaces_the_weights_and_keeps_other_files(folder):
    nn.load_pretrained(model := small(), store(folder, many=True))
    on_first_rank(lambda: (folder / "tokenizer.json").write_text("{}"))
    for size, count in ((200, 4), (200, 4), (2**30, 1), (300, 3)):
        nn.save_pretrained(model, folder, max_shard_size=size)
        files = sorted(folder.glob("*.safetensors"))
        assert len(files) == count and len(list(folder.iterdir())) == count + 1 + (count > 1)
        assert files[0].stat().st_mode == (folder / "tokenizer.json").stat().st_mode
        found = {name: x for file in files for name, x in load_file(file).items()}
        np.testing.assert_equal(found, STORED)
    nn.save_pretrained(model, folder, dtype=paddle.bfloat16)
    for name, x in load_file(folder / "model.safetensors").items():
        assert x.tobytes() == STORED[name].astype(ml_dtypes.bfloat16).tobytes()


@pytest.mark.on(2)
def test_a_save_that_fails_leaves_the_folder_as_it_was(folder, monkeypatch):
    def full_disk(tensors, path, metadata):
        if "square.weight" in tensors:
            raise OSError(28, "No space left on device")
        save_file(tensors, path, metadata)

    nn.save_pretrained(small(), folder / "old", max_shard_size=200)
    before, model = contents(folder / "old"), small()
    monkeypatch.setattr(weight_files, "save_file", full_disk)
    for name in ("old", "new"):
        with pytest.raises(ValueError, match=r"00004.*No space left"):
            nn.save_pretrained(model, folder / name, max_shard_size=200)
    with pytest.raises(ValueError, match="do not make up one tensor same"):
        nn.save_pretrained(model, folder / "old", rename=lambda name: "same")
    with pytest.raises(ValueError, match="dtype must be one of"):
        nn.save_pretrained(model, folder / "old", dtype="int8")
    assert contents(folder / "old") == before and not (folder / "new").exists()


@pytest.mark.on(2)
def test_a_save_that_one_rank_calls_raises_and_the_job_goes_on(folder, monkeypatch, group):
    model = small()
    with monkeypatch.context() as patch:
        patch.setattr(roll_call, "SECONDS", 0.2)
        if group.rank == 0:
            with pytest.raises(RuntimeError, match="must call save_pretrained, but 1 did not"):
                nn.save_pretrained(model, folder)
    assert from_all(folder.exists()) == [False, False]
    nn.save_pretrained(model, folder)
    assert (folder / "model.safetensors").exists()
