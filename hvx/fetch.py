"""Download the model weights in advance, for offline machines.

  python -m hvx.fetch                          the weights of every preset
  python -m hvx.fetch preset=best              the weights of one preset
  python -m hvx.fetch keyframes.model=<name>   with any config key of hvx

They are stored under HF_HOME, and the face detector's under TORCH_HOME. On an x86 machine with no
GPU, their int8 versions are also built, which takes a minute; int8=false skips that.
"""

import sys

from hvx.config import list_presets, load_config
from hvx.errors import HvxError
from hvx.jobs.console import run_command


def main() -> None:
    with run_command(__doc__) as arguments:
        configs = [load_config(preset, arguments) for preset in list_presets()]

        from hvx.models.faces import fetch_face_weights
        from hvx.models.weights import fetch_models
        from hvx.pipeline import Pipeline

        for path in sorted({path for config in configs for path in fetch_models(config.settings)}):
            print(path)
        for config in configs:
            if (pipeline := Pipeline(config.settings, config.device)).uses_int8:
                pipeline.warm_up()
        try:
            print(fetch_face_weights())
        except HvxError as error:
            print(f"warning: {error}; export=hide works without them, but slowly", file=sys.stderr)


if __name__ == "__main__":
    main()
