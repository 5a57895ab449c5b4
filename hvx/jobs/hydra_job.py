"""The function that hydra calls for each job, locally or on another node."""

import os
import signal
from dataclasses import replace
from pathlib import Path
from types import FrameType

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from hvx.config import Config, build_config, flatten_keys
from hvx.config.arguments import parse_overrides
from hvx.jobs.console import log_to_stderr, run_command
from hvx.video.capture import LiveSource, parse_live_source


def run_job(composed: DictConfig, visible_gpus: str | None, live_source: LiveSource | None) -> None:
    """`visible_gpus` is the value of CUDA_VISIBLE_DEVICES when the command started.

    `live_source` is the camera or stream in `input=`, whose URL is masked in `composed`.
    """
    log_to_stderr()
    config, hydra = build_config(Config, composed), HydraConfig.get()
    overrides = parse_overrides([item for item in hydra.overrides.task if "=" in item])
    config.explicit_keys = [key for key, _ in flatten_keys(overrides)]
    if os.environ.get("SUBMITIT_EXECUTOR") == "local":
        config = replace(config, device=assign_device(config.device, hydra.job.num, visible_gpus))
    if os.environ.get("SUBMITIT_EXECUTOR") == "slurm":
        from submitit import JobEnvironment

        ignore_repeated_signal(signal.Signals[f"SIG{JobEnvironment.USR_SIG}"])

    # The imports are deferred, so that --help and an invalid key do not import numpy and av.
    if hydra.mode == RunMode.MULTIRUN:
        from hvx.jobs.corpus import process_shard

        return process_shard(config, Path(hydra.runtime.output_dir))
    # Hydra would print a second line for an error that reached it.
    with run_command():
        from hvx.jobs.corpus import process_live_source, process_shard

        if live_source := live_source or parse_live_source(config.input or ""):
            process_live_source(live_source, config)
        else:
            process_shard(config)


def ignore_repeated_signal(signal_number: int) -> None:
    """Slurm may signal twice. If that interrupts submitit's handler, the job is not requeued."""
    if callable(handler := signal.getsignal(signal_number)):

        def handle_first_signal(signal_number: int, frame: FrameType | None) -> None:
            signal.signal(signal_number, lambda *_: None)
            handler(signal_number, frame)

        signal.signal(signal_number, handle_first_signal)


def assign_device(device: str, job_index: int, visible_gpus: str | None) -> str:
    """Assign `visible_gpus` to local jobs round-robin. submitit would give every job the same."""
    del os.environ["CUDA_VISIBLE_DEVICES"]
    if visible_gpus is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus

    import torch

    gpu_count = torch.cuda.device_count()
    return f"cuda:{job_index % gpu_count}" if gpu_count and device in ("auto", "cuda") else device
