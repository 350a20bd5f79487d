"""The table of all that we change in other libraries. It imports none of them."""

from paddle_tp._overrides.rows import Row

_FLEET = "paddle.distributed.fleet"

# Fleet, on every device.

_P2P = f"{_FLEET}.meta_parallel.pp_utils.p2p_communication"
_GUARD = "On several ranks: `init`, `parallelize`, or the first `nn` Layer or op on token slices."
_CALL = "It ends with the call."

RECOMPUTE = Row(
    "`unchecked` and `parallelize` under recompute",
    (
        f"{_FLEET}.recompute.recompute:RecomputeFunction.forward",
        f"{_FLEET}.recompute.recompute_hybrid:_HPRecomputeFunction.forward",
        f"{_FLEET}.recompute.recompute:_recompute_without_reentrant",
    ),
    trigger="The first use of either.",
    reason="A recomputed block must run with the settings of its first run.",
)
BACKWARD = Row(
    "`backward()` inside `unchecked`",
    ("paddle.base.core:eager.run_backward", "paddle.base.core:eager.run_partial_grad"),
    trigger="The first `unchecked()`.",
    reason="The backward pass of what ran with the checks on must keep them on.",
)
INPUT_BROADCAST = Row(
    "inputs that are token slices",
    (f"{_FLEET}.meta_parallel:TensorParallel._pre_forward",),
    trigger=_GUARD,
    reason="Fleet would replace each rank's tokens with those of the first rank.",
)
STAGE_EXCHANGE = Row(
    "token slices between pipeline stages",
    (f"{_P2P}:_p2p_helper",),
    trigger=_GUARD,
    reason="Partial sends would splice different ranks' tensors, and NCCL refuses strided ones.",
)
PIPELINE_ENGINE = Row(
    "token slices in your own `PipelineLayer`",
    (f"{_FLEET}.meta_parallel:PipelineParallel.__init__",),
    trigger="`init` on several ranks.",
    reason="The stages must agree to send whole tensors if any of them works on token slices.",
)
PARTIAL_SENDS = Row(
    "whole sends between pipeline stages",
    (f"{_P2P}:_enable_partial_send_recv",),
    trigger="A `Runner`'s step, or after `init` a pipeline engine with token slices.",
    reason="Fleet keeps one setting for all engines, that of the one that was built last.",
    undo="A `Runner` restores it after the step, and fleet sets it anew for the next engine.",
)
STRATEGY = Row(
    "a `Runner`'s own pipeline settings",
    (f"{_FLEET}:fleet._user_defined_strategy?",),
    trigger="Building a `Runner`.",
    reason="`fleet.distributed_model` takes no strategy as an argument.",
    undo=_CALL,
)
DATA_PARALLEL = Row(
    "shards under `DataParallel`",
    ("paddle:DataParallel.__init__",),
    trigger=_GUARD,
    reason="It would average different shards, and it crashes on a group of one.",
)
DATA_PARALLEL_SOURCE = Row(
    "the first weights of a sharded `DataParallel`",
    ("paddle.distributed.parallel:sync_params_buffers",),
    trigger="Building a `DataParallel` around shards or a pipeline stage.",
    reason="It would give all ranks the weights of rank 0, whatever its `group`.",
    undo=_CALL,
)
DATA_PARALLEL_RECORD = Row(
    "`main_grad` under `DataParallel`",
    ("paddle:DataParallel.__call__",),
    trigger=f"{_GUARD[:-1]}, or a `main_grad` that was set by hand.",
    reason="Paddle keeps no record of which gradients it averages, and it would miss that one.",
)
SHARD_REFUSALS = Row(
    "the refusal to mix different shards",
    (
        f"{_FLEET}.meta_parallel.sharding.group_sharded_optimizer_stage2"
        ":GroupShardedOptimizerStage2.__init__",
        f"{_FLEET}.meta_parallel.sharding.group_sharded_stage3:GroupShardedStage3.__init__",
        f"{_FLEET}.utils.hybrid_parallel_util:sync_params_buffers",
    ),
    trigger=_GUARD,
    reason="Given the wrong group, they would overwrite one rank's shards with another's.",
)
FLEET_LAYERS = Row(
    "the `mp_group` of fleet's own layers",
    (
        *(
            f"{_FLEET}.layers.mpu.mp_layers:{layer}.__init__"
            for layer in ("VocabParallelEmbedding", "ColumnParallelLinear", "RowParallelLinear")
        ),
        *(
            f"{_FLEET}.utils.sequence_parallel_utils:{kind}SequenceParallelLinear.__init__"
            for kind in ("Column", "Row")
        ),
    ),
    trigger=f"{_GUARD[:-1]}, or clipping one of their shards.",
    reason="Their shards do not tell over which group a gradient's norm adds up.",
)
STAGE_1 = Row(
    "clipping under sharding stage 1",
    tuple(
        f"{_FLEET}.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer:{optimizer}.{name}"
        for optimizer in ("DygraphShardingOptimizer", "DygraphShardingOptimizerV2")
        for name in ("reduce_gradients", "step", "clear_grad")
    ),
    trigger=_GUARD,
    reason="Fleet keeps no record of whether it has reduced the gradients to their owners.",
)
TIMEOUT = Row(
    "the `timeout` of `init`",
    (),
    changes="`ParallelEnv._pg_timeout`",
    trigger="`init(timeout=...)`.",
    reason="Paddle reads the timeout of new groups from its record of the environment.",
)
MKL = Row(
    "full speed on AMD processors",
    (),
    changes="the variable `MKL_DEBUG_CPU_TYPE`",
    trigger="`init` or the `paddle-tp` command, on an AMD processor with AVX2.",
    reason="Paddle's MKL takes a slow path there unless it is 5.",
    undo="Set the variable yourself, and it is left alone.",
)
PLAIN_STORES = Row(
    "a clean exit",
    (),
    changes="`FLAGS_tcp_store_using_libuv`",
    trigger="`init` on several ranks.",
    reason="A libuv store crashes its process if another rank leaves while that process exits.",
    undo="Set the variable yourself, and it is left alone.",
)

# CPU ranks.

_CPU = "`init` on CPU ranks."
_STRICT = "`init(strict=True)` on CPU ranks."
_GLOO = "paddle.base.core:ProcessGroupGloo"
_NEW_GROUP = "paddle.distributed.collective:_new_process_group_impl"

DEVICE_ID = Row(
    "`PipelineLayer` on a CPU",
    ("paddle.distributed:ParallelEnv._device_id?",),
    trigger="`init` on a CPU.",
    reason="It reads a device id that a CPU build never sets.",
)
GLOO_STORES = Row(
    "subgroups of CPU ranks",
    (_NEW_GROUP,),
    trigger=_CPU,
    reason="From four ranks up, gloo groups that share a store overwrite each other's addresses.",
)
GLOO_TIMEOUT = Row(
    "CPU ranks that are over 30 seconds apart",
    (),
    changes="the group's C++ context",
    trigger="Each gloo group, from `init` on.",
    reason="Paddle binds no way to set gloo's timeout, so its C++ setter is called through ctypes.",
)
FLEET_OPS = Row(
    "fleet's parallel layers on CPU ranks",
    tuple(
        f"{module}:{name}"
        for module in (f"{_FLEET}.layers.mpu.mp_ops", "paddle.distributed.collective")
        for name in (
            "_c_identity",
            "_mp_allreduce",
            "_c_split",
            "_c_concat",
            "_c_softmax_with_cross_entropy",
        )
    ),
    trigger=_CPU,
    reason="Their CPU kernels only raise.",
)
GLOO_REDUCE_SCATTER = Row(
    "reduce-scatter on CPU ranks",
    (f"{_GLOO}.reduce_scatter_tensor",),
    trigger=_CPU,
    reason="Gloo has none.",
)
GLOO_FLOAT16 = Row(
    "float16 sums on CPU ranks",
    (f"{_GLOO}.all_reduce", f"{_GLOO}.reduce"),
    trigger="`init` on CPU ranks that are not strict.",
    reason="Gloo adds float16 up wrongly, so they run in float32.",
)
GLOO_REDUCER = Row(
    "`DataParallel` on CPU ranks",
    ("paddle.base.core:EagerReducer",),
    trigger=_CPU,
    reason="It is C++ and uses gloo directly, so float16 parameters must be refused.",
)
GLOO_SENDS = Row(
    "pipelines on CPU ranks",
    (),
    changes="the stages' process group, and fleet's strategy",
    trigger="`init` on CPU ranks that are not strict.",
    reason="Gloo's `isend` blocks, so two stages get a queue of 32 messages each "
    "way. Batched sends, partial sends and the broadcast of inputs need a GPU, and are turned off.",
)
STRICT_GROUPS = Row(
    "process groups that behave as NCCL's",
    (_NEW_GROUP,),
    trigger=_STRICT,
    reason="Every process group, the default one included, must refuse what NCCL refuses.",
)
STRICT_KERNELS = Row(
    "fleet's GPU kernels on strict ranks",
    tuple(f"paddle._C_ops:{name}" for name in ("c_identity", "c_concat", "c_split")),
    trigger=_STRICT,
    reason="Fleet's Python must run as it does on a GPU, and their CPU kernels only raise.",
)
STRICT_BROADCAST = Row(
    "the broadcast of inputs on strict ranks",
    (
        f"{_FLEET}.utils.hybrid_parallel_util:broadcast_input_data",
        f"{_FLEET}.meta_parallel.tensor_parallel:broadcast_input_data",
    ),
    trigger=_STRICT,
    reason="Fleet's refuses a CPU.",
)

# Checkpoints and optimizers.

_OPTIMIZER = "paddle.optimizer:Optimizer"
_DYGRAPH = f"{_FLEET}.meta_optimizers.dygraph_optimizer"

OPTIMIZER_STEP = Row(
    "an optimizer's step on shards, or after a load",
    (f"{_OPTIMIZER}._apply_optimize", f"{_OPTIMIZER}.apply_gradients"),
    trigger=f"{_GUARD[:-1]}; or any load into half-precision weights.",
    reason="Its state must follow a split or a load, an update that takes norms needs whole "
    "tensors, and the first steps compare the ranks' replicas.",
)
OWN_STEPS = Row(
    "the refusal of an optimizer with a `step` of its own",
    (f"{_OPTIMIZER}.*",),
    trigger=f"{_GUARD[:-1]}; or any load into half-precision weights.",
    reason="A subclass's `step` may take a shard for the whole, so all are wrapped.",
)
OPTIMIZER_WRAPPERS = Row(
    "shards under fleet's optimizers",
    (
        f"{_DYGRAPH}.hybrid_parallel_optimizer:HybridParallelOptimizer.__init__",
        f"{_DYGRAPH}.dygraph_sharding_optimizer:DygraphShardingOptimizer.__init__",
        f"{_DYGRAPH}.dygraph_sharding_optimizer:DygraphShardingOptimizerV2.__init__",
        *SHARD_REFUSALS.targets[:2],
    ),
    trigger=_GUARD,
    reason="An optimizer does not know its wrappers, which hide other ranks' parameters from it.",
)
CLIPS = Row(
    "the dense norm in Paddle's clips",
    tuple(
        f"paddle.nn:{clip}.{method}"
        for method in ("_dygraph_clip", "_pir_clip")
        for clip in ("ClipGradByGlobalNorm", "ClipGradByNorm")
    ),
    trigger=_GUARD,
    reason="Each rank would clip by the norm of its own shards.",
)
PARAMETER_UTILITIES = Row(
    "shards in `paddle.nn.utils`",
    tuple(
        f"paddle.nn.utils:{name}"
        for name in (
            "clip_grad_norm_",
            "parameters_to_vector",
            "vector_to_parameters",
            "weight_norm",
            "spectral_norm",
        )
    ),
    trigger=_GUARD,
    reason="They would take a shard for the whole. Names that were imported earlier change too.",
)
SCALER = Row(
    "a `GradScaler` on shards",
    ("paddle.amp:AmpScaler._unscale",),
    trigger=_GUARD,
    reason="Only the rank whose shard overflowed would skip the step.",
)
PIPELINE_STAGES = Row(
    "the dense norm of your own `PipelineLayer`",
    (f"{_FLEET}.meta_parallel:PipelineLayer.__init__",),
    trigger="`init` on several ranks.",
    reason="A parameter does not tell that other stages hold the rest of its model.",
)

# Saving and loading a split model.

_LIBRARIES = ("paddlenlp", "paddleformers", "paddlefleet")
_FIRST_SHARD = "The first `parallelize` or `tp.nn` Layer of a job with several ranks."

STATE_DICTS = Row(
    "Paddle's own saving and loading of a split model",
    (
        "paddle.nn:Layer.set_state_dict",
        "paddle.nn:Layer.set_dict",
        "paddle.nn:Layer.load_dict",
        "paddle.nn:Layer.full",
        "paddle:save",
    ),
    trigger=_FIRST_SHARD,
    reason="Paddle skips a dense tensor that is meant for a shard, joins packed shards in fleet's "
    "order, and lets one rank save its shards as if they were the model.",
)
SHARDED_STATE_DICT = Row(
    "Paddle's distributed checkpoints of a parallelized model",
    (),
    trigger="`parallelize`, on each layer that holds a shard.",
    reason="The layer's own `sharded_state_dict` takes a shard for the whole tensor.",
    undo="`to_dense` gives a copy without it.",
    changes="`sharded_state_dict` of the model's layers",
)
SAVE_PRETRAINED = Row(
    "`save_pretrained` of PaddleNLP's and PaddleFormers' models",
    tuple(
        f"{each}.transformers.model_utils:PretrainedModel.save_pretrained" for each in _LIBRARIES
    ),
    trigger=_FIRST_SHARD,
    reason="It would write a rank's shards under the dense model's names.",
)
SAVE_ADAPTERS = Row(
    "`save_pretrained` of their adapters",
    (
        *(f"{each}.peft.lora.lora_model:LoRAModel.save_pretrained" for each in _LIBRARIES),
        "paddlenlp.peft.lokr.lokr_model:LoKrModel.save_pretrained",
        "paddlenlp.peft.vera.vera_model:VeRAModel.save_pretrained",
    ),
    trigger=_FIRST_SHARD,
    reason="It would write a rank's shards of the adapters.",
)
TRAINER_SAVES = Row(
    "Their Trainers' saving of a split model",
    tuple(
        f"{each}.trainer.trainer:Trainer.{name}"
        for each in _LIBRARIES
        for name in ("train", "_save")
    ),
    trigger=_FIRST_SHARD,
    reason="`save_model` must give the dense model, and a format that would lose shards must be "
    "refused before training starts.",
)
LAZY_MODELS = Row(
    "Building their models under `paddle.LazyGuard`",
    tuple(f"{each}.transformers.model_utils:PretrainedModel.init_weights" for each in _LIBRARIES),
    trigger="`paddle_tp.init`.",
    reason="The constructor would fill the lazy parameters, the whole model on every rank.",
)
UNIFIED_CHECKPOINTS = Row(
    "PaddleNLP's unified checkpoints of a split model",
    tuple(
        "paddlenlp.trainer.unified_checkpoint.unified_checkpoint:"
        f"UnifiedCheckpointHandler.{verb}_unified_checkpoint"
        for verb in ("save", "load")
    ),
    trigger=_FIRST_SHARD,
    reason="They join and split weights only as PaddleNLP's own tensor parallelism does.",
)

# `parallelize`.

DROPOUT = Row(
    "dropout on split tensors",
    tuple(
        f"paddle._C_ops:{name}?"
        for name in (
            *("dropout", "dropout_", "fused_dropout_add", "memory_efficient_attention"),
            *("flash_attn", "flash_attn_qkvpacked", "flashmask_attention"),
            *("flash_attn_unpadded", "flash_attn_varlen_qkvpacked"),
        )
    ),
    trigger="`parallelize` on several ranks.",
    reason="Inside a parallelized model, a tensor that is split needs a mask of the rank's own.",
)
TENSOR_DEGREE = Row(
    "the tensor degree inside a parallelized model",
    (f"{_FLEET}:HybridCommunicateGroup.get_model_parallel_world_size",),
    trigger="`parallelize` on several ranks.",
    reason="The model's code is dense, so it sees 1. Bloom's would take its head for a shard.",
)
SPLIT_MODEL = Row(
    "the model that you pass to `parallelize`",
    (),
    changes="its layers' `forward`, head counts and tables of parameters, and those of its "
    "methods that read a weight",
    trigger="`parallelize` on several ranks.",
    reason="The layers' own code must see shards where they are split, and else dense weights.",
    undo="`to_dense` takes it back in its copy.",
)

# `patch` and `patch_trainers`.

NLP, FORMERS, FLEET_LIBRARY = "paddlenlp", "paddleformers", "paddlefleet"
TRAINER_MODULES = tuple(f"{library}.trainer.trainer" for library in (NLP, FORMERS, FLEET_LIBRARY))
# The prefix and module of each PaddleNLP model whose criterion has an adapter.
NLP_MODELS = {
    name: f"{NLP}.transformers.{name.lower().replace('moe', '_moe')}.modeling"
    for name in (
        "Bloom",
        "Gemma",
        "GPT",
        "Llama",
        "Mistral",
        "Mixtral",
        "QWen",
        "Qwen2",
        "Qwen2Moe",
    )
}
_NLP_CRITERIA = tuple(f"{x}:{name}PretrainingCriterion.forward" for name, x in NLP_MODELS.items())
_FUSED_NAMES = ("fused_head_and_loss_fn", "FusedHeadAndCrossEntropy", "parallel_matmul")
_OWN_MATMULS = "llama qwen2 gpt gemma qwen qwen2_moe mistral mixtral deepseek_v2 chatglm_v2"
_PATCHED_CALL = "A call of a patched model."
_NO_MODEL = "`patch()` with no model."
_HANDLE = "`undo()` on the handle."

PATCHED_MODEL = Row(
    "`patch` on your model",
    (),
    trigger="`patch(model)`, `patch_trainers` or `parallelize`.",
    reason="The model's calls, and a loss that is computed outside of them, must be intercepted.",
    changes="The model's `forward` and `__getstate__`, with a hook that does nothing; a last "
    "pipeline stage's loss functions and schedule nodes; a Trainer's `compute_loss`, `train`, "
    "`evaluate`, `log` or `training_step`",
    undo=_HANDLE,
)
HEADS_AND_LOSSES = Row(
    "the heads and losses that `patch` fuses",
    (
        *(f"paddle._C_ops:{name}" for name in ("matmul", "linear", "linear_v2")),
        "paddle:Tensor.__matmul__",
        "paddle._C_ops:cross_entropy_with_softmax",
        "paddle.nn.functional:cross_entropy",
    ),
    trigger=_PATCHED_CALL,
    reason="A head's matmul must return lazy logits, and a cross entropy must take them.",
    undo=_CALL,
)
GRAPH_BOUNDARIES = Row(
    "PyLayers, recompute and static graphs under `patch`",
    (
        "paddle.autograd:PyLayer.apply",
        "paddle.jit.dy2static.program_translator:StaticFunction.__call__",
        "paddle.base.core:eager.run_backward",
        "paddle.base.core:eager.run_partial_grad",
        f"{_FLEET}.recompute.recompute:_recompute_without_reentrant",
    ),
    trigger=_PATCHED_CALL,
    reason="Lazy logits must neither enter nor leave them.",
    undo=_CALL,
)
ALL_KERNELS = Row(
    "lazy logits in any Paddle function",
    (
        "paddle._C_ops:*",
        "paddle.distributed:stream.*",
        "paddle:Tensor.*",
        "paddle.base.framework:VariableMetaClass.__instancecheck__",
    ),
    trigger="The first lazy logits of a patched call.",
    reason="Kernels, wherever a module holds them, collectives and operators must make the logits "
    "real before they read them or overwrite their inputs. Type checks must accept them.",
    undo=_CALL,
)
KEPT_LOGITS = Row(
    "`paddle.grad` of logits under `patch`",
    ("paddle.base.core:eager.run_partial_grad",),
    trigger="The first patched call that makes real logits after their loss was fused.",
    reason="It must refuse those logits, since that loss's gradient does not pass through them.",
)
FLEET_HEADS = Row(
    "fleet's sharded heads under `patch`",
    tuple(
        f"{module}:{name}"
        for module in (f"{_FLEET}.layers.mpu.mp_ops", "paddle.distributed.collective")
        for name in ("_c_identity", "_c_concat", "_c_softmax_with_cross_entropy")
    ),
    trigger=f"{_PATCHED_CALL[:-1]} on tensor-parallel ranks.",
    reason="The fused head takes the place of their collectives and their loss.",
    undo=_CALL,
)
UNUSED_PARAMETERS = Row(
    "lazy logits under `DataParallel`",
    ("paddle:DataParallel._find_tensor",),
    trigger=f"{_PATCHED_CALL[:-1]}, or {_NO_MODEL}",
    reason="It would take the parameters behind lazy logits for unused.",
    undo=f"{_CALL[:-1]}, or with {_HANDLE}",
)
CRITERIA = Row(
    "the libraries' criteria, and PaddleFleet's head, under `patch`",
    (
        *_NLP_CRITERIA,
        f"{FORMERS}.nn.criterion.interface:CriterionLayer.forward",
        f"{FORMERS}.nn.criterion.sft_loss:sft_loss_forward",
        f"{FLEET_LIBRARY}.tensor_parallel.layers:ColumnParallelLinear.forward",
        f"{FLEET_LIBRARY}.models.common.language_loss.language_loss:LanguageLoss.forward_impl",
    ),
    trigger=f"{_PATCHED_CALL[:-1]}, for the modules that have been imported.",
    reason="Their masked means miscount, and PaddleFleet multiplies inside PyLayers.",
    undo=_CALL,
)
TRAINER_STEPS = Row(
    "`metrics` and `eval_logits` under a Trainer",
    tuple(
        f"{module}:Trainer.{name}?"
        for module in TRAINER_MODULES
        for name in ("train", "evaluate", "predict", "training_step", "prediction_step")
    ),
    trigger="`patch` with either option.",
    reason="The model must know which Trainer runs it, and whether that wants predictions.",
    undo=_HANDLE,
)
TRAINERS = Row(
    "`patch_trainers`",
    tuple(f"{module}:Trainer.__init__" for module in TRAINER_MODULES),
    trigger="`patch_trainers` or `paddle-tp run`, once the module is imported.",
    reason="A recipe builds its model itself.",
    undo=_HANDLE,
)
NLP_FUNCTIONS = Row(
    "`patch()` in PaddleNLP",
    (
        *(f"{NLP}.transformers.tensor_parallel_utils:{x}" for x in _FUSED_NAMES),
        f"{NLP}.transformers.tensor_parallel_utils:parallel_linear",
        *(
            f"{NLP}.transformers.{folder}.modeling:parallel_matmul"
            for folder in (*_OWN_MATMULS.split(), "bloom", "chatglm", "glm")
        ),
    ),
    trigger=_NO_MODEL,
    reason="Ours take their place, in every module that holds them.",
    undo=_HANDLE,
)
FORMERS_FUNCTIONS = Row(
    "`patch()` in PaddleFormers",
    tuple(f"{FORMERS}.transformers.tensor_parallel_utils:{name}" for name in _FUSED_NAMES),
    trigger=_NO_MODEL,
    reason=NLP_FUNCTIONS.reason,
    undo=_HANDLE,
)
NLP_PREFERENCES = Row(
    "fused DPO and KTO in PaddleNLP",
    (
        f"{NLP}.transformers.dpo_criterion:DPOCriterion.dpo_logps",
        f"{NLP}.transformers.kto_criterion:KTOCriterion.kto_logps",
        f"{NLP}.generation.utils:GenerationMixin.generate",
        *(f"{module}:{name}LMHead.forward" for name, module in NLP_MODELS.items()),
        *_NLP_CRITERIA,
    ),
    trigger=_NO_MODEL,
    reason="Under `use_fused_head_and_loss_fn`, no head returns what these losses unpack. Heads "
    "then hand lazy logits on to them or to the model's criterion, except in `generate`.",
    undo=_HANDLE,
)
FORMERS_PREFERENCES = Row(
    "fused DPO in PaddleFormers",
    (f"{FORMERS}.nn.criterion.dpo_loss:dpo_logps",),
    trigger=_NO_MODEL,
    reason="Its fused loss fails above a batch size of 1.",
    undo=_HANDLE,
)

# `paddle-tp run`.

_CPU_RUN = "`paddle-tp run` without an accelerator, once the module is imported."

CPU_LAUNCHER = Row(
    "PaddleFormers' launcher on a CPU",
    (f"{FORMERS}.cli.launcher:*",),
    trigger=_CPU_RUN,
    reason="It starts one rank for each visible GPU, so the environment shows it one, on gloo.",
)
CPU_TRAINER = Row(
    "a Trainer on CPU ranks",
    tuple(
        f"{module}:{name}"
        for module in TRAINER_MODULES
        for name in (
            "TrainingArguments.__post_init__",
            "Trainer._wrap_distributed_optimizer?",
            "GPTModel?",
        )
    ),
    trigger=_CPU_RUN,
    reason="Fleet must start through `init`, and the Trainer counts on a GPU build's wrappers.",
)
CPU_DEVICE_CALLS = Row(
    "a Trainer on a CPU",
    ("paddle:device.synchronize", "paddle:Tensor.cuda"),
    trigger="`paddle-tp run` without an accelerator, once a Trainer is imported.",
    reason="It calls them whatever its device, and on a CPU they raise.",
)
CPU_DPO = Row(
    "PaddleFormers' DPO on one CPU rank",
    (f"{FORMERS}.cli.train.dpo.dpo_trainer:DPOTrainer._wrap_ref_model",),
    trigger=_CPU_RUN,
    reason="It hands its reference model to a fleet that has not been started.",
)

ROWS = tuple(row for row in list(globals().values()) if isinstance(row, Row))
