"""A language model as fleet's `PipelineLayer`."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc

from paddle_tp._checks import integer
from paddle_tp._paddle.groups import hybrid_group
from paddle_tp.comm import guards, token_slices
from paddle_tp.nn.sharded import layer_group
from paddle_tp.nn.vocabulary import Head, Table
from paddle_tp.pipeline.stages import is_first_stage, is_last_stage
from paddle_tp.state.spread import watch


class PipelineLM(PipelineLayer):
    """An embedding, some layers and a fused head, spread over fleet's pipeline stages.

    Each rank builds only its own stage. `Runner` trains and evaluates the model. As in any
    `PipelineLayer`, a layer starts from a seed that depends on its position alone.

    Args:
        embedding: a `LayerDesc` of a `VocabParallelEmbedding` or a `GridEmbedding`.
        layers: `LayerDesc`s. The last returns the hidden states, or those and a scalar auxiliary
            loss, whose mean over the micro-batches is added to the training loss.
        head: a `LayerDesc` of a `ParallelLMHead` or a `GridLMHead`. With None the head is tied:
            the last stage holds a copy of the embedding, which starts equal, gets the sum of
            both gradients, and counts once in the gradient norm.
        seg_method: as in `PipelineLayer`. None gives each stage equally many of the most
            frequent kind of layer.
        num_virtual_pipeline_stages: above 1, the schedule is interleaved.
        **options: go to `PipelineLayer`, such as `recompute_interval`.
    """

    def __init__(
        self,
        embedding: LayerDesc,
        layers: Sequence[LayerDesc],
        head: LayerDesc | None = None,
        *,
        seg_method: str | list[int] | None = None,
        num_virtual_pipeline_stages: int = 1,
        **options: Any,
    ) -> None:
        if (hybrid := hybrid_group()) is None:
            raise RuntimeError("Call paddle_tp.init before building a PipelineLM.")
        guards.install()
        _check_desc("embedding", embedding, Table)
        for desc in layers:
            _check_desc("Each of layers", desc, paddle.nn.Layer)
        if head is not None:
            _check_desc("head", head, Head)
        stages = hybrid.get_pipe_parallel_world_size()
        virtual = integer("num_virtual_pipeline_stages", num_virtual_pipeline_stages, minimum=1)
        if virtual > 1 and stages < 3:
            raise ValueError(f"Fleet interleaves only 3 or more stages, and there are {stages}.")
        built: dict[str, paddle.nn.Layer] = {}
        descs = [_noted(desc, f"layers.{i}.", built) for i, desc in enumerate(layers)]
        if head is None:
            ends = [_shared(embedding, forward) for forward in (None, _pass_on)]
        else:
            ends = [embedding, LayerDesc(_HeadHolder, _noted(head, "head.", built))]
        seg_method = seg_method or _even_segments(layers, stages, virtual)
        super().__init__(
            [_noted(ends[0], "embedding.", built), *descs, ends[1]],
            topology=hybrid.topology(),
            loss_fn=self._on_last_stage,
            seg_method=seg_method,
            num_virtual_pipeline_stages=virtual,
            **options,
        )
        if head is None and is_last_stage():
            table = built["embedding."] = self.shared_layers["embedding"]
            table.weight.is_firstly_shared = is_first_stage()
        watch(self)
        # In lists, so that Paddle does not register the layers a second time.
        self._parts = list(built.items())
        self._head = []
        if is_last_stage():
            self._head.append(table.tied_head() if head is None else built["head."])
        self._objective: Callable[..., Tensor] | None = None
        self._embedding_options = dict(embedding.kwargs)

    @property
    def head(self) -> Head | None:
        """The head, on the last stage."""
        return self._head[0] if self._head else None

    def named_parts(self) -> dict[str, paddle.nn.Layer]:
        """This stage's layers, by the prefix of their names in a dense state dict."""
        return dict(self._parts)

    def forward(self, input: Any, chunk_id: int | None = None) -> Any:
        output = super().forward(input, chunk_id)
        if isinstance(output, Tensor) and output.stop_gradient and paddle.is_grad_enabled():
            # Fleet's stages wait for a gradient even where everything before them is frozen.
            output = output.detach()
            output.stop_gradient = False
        return output

    def allreduce_shared_weight_gradients(self) -> None:
        # Fleet would make up a gradient of zeros for a frozen table, and send it.
        table = self.named_parts().get("embedding.")
        if table is None or not table.weight.stop_gradient:
            super().allreduce_shared_weight_gradients()

    def _record_token_split(self, ids: Tensor) -> None:
        """Tell a later stage how the embedding, on the first, splits a micro-batch's tokens."""
        options = self._embedding_options
        if options.get("sequence_parallel") and (group := layer_group(options.get("mp_group"))):
            axis = options.get("sequence_axis", 0) % (ids.ndim + 1)
            token_slices.record_split(group, ids.shape, min(axis, ids.ndim - 1))

    def _forget_second_tied_gradient(self) -> None:
        """Call before a schedule, which ends by adding up the gradients of a tied weight's copies.

        Both already hold the whole sum of earlier schedules, and only one may bring it along.
        """
        table = self.named_parts().get("embedding.")
        if table is not None and not is_first_stage():
            gradient = getattr(table.weight, "main_grad", table.weight.grad)
            if gradient is not None:
                gradient.zero_()

    def _on_last_stage(self, output: Any, targets: Any) -> Tensor:
        if self._objective is None:
            raise RuntimeError("Train and evaluate a PipelineLM through paddle_tp.pipeline.Runner.")
        hidden, auxiliary = output if isinstance(output, tuple) else (output, None)
        return self._objective(self._head[0], hidden, auxiliary, *targets)


class _HeadHolder(paddle.nn.Layer):
    """Gives the head's parameters a stage. The head itself runs later, with the labels."""

    def __init__(self, head: LayerDesc) -> None:
        super().__init__()
        self.head = head.build_layer()

    def forward(self, x: Any) -> Any:
        return x


def _pass_on(embedding: Table, x: Any) -> Any:
    return x


def _shared(embedding: LayerDesc, forward: Callable[..., Any] | None) -> SharedLayerDesc:
    layer, inputs, kwargs = embedding.layer_func, embedding.inputs, embedding.kwargs
    return SharedLayerDesc("embedding", layer, forward, "weight", *inputs, **kwargs)


def _noted(desc: LayerDesc, prefix: str, built: dict[str, paddle.nn.Layer]) -> LayerDesc:
    """A `desc` that enters its layer in `built`, if this stage builds it."""

    def build_layer() -> paddle.nn.Layer:
        built[prefix] = desc.build_layer()
        return built[prefix]

    noted = copy.copy(desc)
    noted.build_layer = build_layer
    return noted


def _check_desc(name: str, desc: Any, kind: type) -> None:
    if type(desc) is not LayerDesc or not issubclass(desc.layer_func, kind):
        wanted = {Table: "a paddle_tp embedding", Head: "a paddle_tp head"}.get(kind, "a Layer")
        raise TypeError(f"{name} must be a fleet LayerDesc of {wanted}, got {desc}.")


def _even_segments(layers: Sequence[LayerDesc], stages: int, virtual: int) -> str:
    if stages == 1:
        return "uniform"
    kinds = Counter(desc.layer_func.__name__ for desc in layers)
    name, count = kinds.most_common(1)[0] if kinds else ("any", 0)
    if count == 0 or count % (stages * virtual):
        raise ValueError(
            f"{count} {name} layers cannot be divided evenly among {stages} stages"
            + (f" of {virtual} chunks each." if virtual > 1 else ". Give a seg_method.")
        )
    return f"layer:^{re.escape(name)}$"
