"""What `paddle-tp run` does inside each Python process of its command.

This folder goes first on the command's PYTHONPATH, where Python finds `sitecustomize`. Nothing
imports Paddle until the process itself imports a Trainer.
"""

import functools
import importlib
import json
import os
from types import ModuleType

from paddle_tp.fuse.imports import after_import
from paddle_tp.fuse.libraries import FORMERS, TRAINER_MODULES

OPTIONS = "PADDLE_TP_RUN"


def start() -> None:
    options = json.loads(os.environ[OPTIONS])

    @functools.cache
    def patch_once() -> None:
        importlib.import_module("paddle_tp.fuse.trainers").patch_trainers(**options)

    after_import(dict.fromkeys(TRAINER_MODULES, lambda module: patch_once()))
    after_import(
        dict.fromkeys(TRAINER_MODULES, functools.partial(_on_cpu, "repair_trainer"))
        | {
            f"{FORMERS}.cli.launcher": functools.partial(_on_cpu, "repair_launcher"),
            f"{FORMERS}.cli.train.dpo.dpo_trainer": functools.partial(_on_cpu, "repair_dpo"),
        }
    )


def _on_cpu(repair: str, module: ModuleType) -> None:
    repairs = importlib.import_module("paddle_tp.fuse.cpu_trainers")
    if repairs.has_only_cpus():
        getattr(repairs, repair)(module)
