"""The `hvx` command. Its help text is in conf/hydra/help/hvx.yaml."""

import gc
import logging
import os
import shutil
import sys
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path

import hydra
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from hvx.config import Config, load_config
from hvx.config.arguments import quote_override
from hvx.errors import HvxError, get_first_line
from hvx.jobs.console import log_to_stderr, run_command
from hvx.jobs.hydra_job import run_job
from hvx.jobs.progress import log_heartbeat
from hvx.settings.pipeline import CONFIG_DIRECTORY
from hvx.video.capture import parse_live_source

log = logging.getLogger("hvx")


def main() -> None:
    log_to_stderr()
    # Avoid full garbage collections over torch's million objects during imports.
    # Do not call `gc.freeze` at exit: Triton would report its uncollected objects as leaks.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    # By default torch's threads busy-wait. With one core occupied, a run is then 4× slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    with run_command() as arguments:
        if arguments == ["--version"]:
            return print("hvx", version("hvx"))
        flags = {argument for argument in arguments if argument.startswith("-")}
        for key in (field.name for field in fields(Config)):
            if any(flag.partition("=")[0] == f"--{key}" for flag in flags):
                raise HvxError(f"--{key} is not a flag; write {key}=..., with no dashes")
        # Hydra's other flags print information instead of running, or add config files.
        if flags <= {"-m", "--multirun"}:
            _validate_overrides([item for item in arguments if item not in flags], bool(flags))
        unmasked_values = dict(item.lstrip("+").partition("=")[::2] for item in sys.argv[1:])
        live_source = parse_live_source(unmasked_values.get("input", ""))
        # A launcher would write the URL into its job files.
        if live_source and (flags & {"-m", "--multirun"} or "hydra.mode" in unmasked_values):
            raise HvxError("a camera or a stream is recorded by one job; leave out -m")
        sys.argv[1:] = map(quote_override, arguments)
        visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")

        @hydra.main(config_path=str(CONFIG_DIRECTORY), config_name="config")
        def launch_job(composed_config: DictConfig) -> None:
            with log_heartbeat():
                run_job(composed_config, visible_gpus, live_source)

        # Without this, hydra prints a traceback instead of raising the error.
        os.environ["HYDRA_FULL_ERROR"] = "1"
        try:
            launch_job()
        except (HydraException, OmegaConfBaseException) as error:
            raise HvxError(f"{get_first_line(error).rstrip('.')}; see --help") from error
        except RuntimeError as error:
            if not type(error).__module__.startswith("submitit"):
                raise
            raise HvxError(f"a job failed: {get_first_line(error)}; see <output>/.logs/") from error


def _validate_overrides(overrides: list[str], is_multirun: bool) -> None:
    """Reject invalid overrides before torch is imported or a job is queued."""
    hvx_overrides = [item for item in overrides if not item.lstrip("+~").startswith("hydra")]
    config = load_config(overrides=hvx_overrides)
    if config.input is None:
        raise HvxError("there is no input; try hvx input=clip.mp4, or see --help")
    launcher = next((item for item in overrides if item.startswith("hydra/launcher=")), None)
    if launcher and not is_multirun:
        raise HvxError(f"{launcher} has no effect without -m; add -m before the keys")
    if launcher == "hydra/launcher=slurm" and not shutil.which("srun"):
        raise HvxError("Slurm is not installed here; use a login node, or hydra/launcher=local")
    if launcher:
        log.info("launching; job logs are written to %s", Path(config.output, ".logs"))


if __name__ == "__main__":
    main()
