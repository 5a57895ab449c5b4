"""Importing or calling hvx changes no global state of the host program, and prints nothing."""

import json
import subprocess
import sys

# A new interpreter, because this one has imported everything already.
PROGRAM = """
import hashlib, json, logging, os, pickle, random, signal, sys, multiprocessing
import numpy as np, torch

def get_state():
    root, cudnn = logging.getLogger(), torch.backends.cudnn
    hydra = sys.modules.get("hydra.core.global_hydra")
    seeds = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
    return {
        "seeds": hashlib.sha256(pickle.dumps(seeds)).hexdigest(),
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "modes": (
            torch.is_grad_enabled(), torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"),
        ),
        "defaults": (torch.get_default_dtype(), torch.get_default_device(), np.geterr()),
        "kernels": (
            torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision(),
            cudnn.benchmark, cudnn.deterministic, torch.backends.mkldnn.enabled,
        ),
        "logging": (root.level, list(root.handlers), logging.root.manager.disable),
        "hydra": bool(hydra and hydra.GlobalHydra.instance().is_initialized()),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "start method": multiprocessing.get_start_method(allow_none=True),
        "directory": (os.getcwd(), sorted(os.listdir())),
        "streams": (sys.stdout, sys.stderr, sys.excepthook),
    }

def record_changes(step):
    changed.extend(f"{step}: {key}" for key, value in get_state().items() if value != initial[key])

frames = torch.randint(60, (40, 3, 48, 64), dtype=torch.uint8)
frames[:, 0, 8:40, 24:40] += 180
with open("boxes.txt", "w") as file:
    file.writelines(f"{n},1,25,9,16,32,1,-1,-1,-1\\n" for n in range(1, 41))
torch.set_num_threads(1)
initial, changed = get_state(), []

import hvx.ops
import hvx.nn
slow_imports = sorted({"av", "hydra", "transformers", "torch._dynamo"} & set(sys.modules))
record_changes("import")
logits = torch.zeros(4, 48, 64, requires_grad=True)
hvx.nn.Refine()(logits, frames[:4] / 255).sum().backward()
record_changes("ops")
import hvx.data
extractor = hvx.Extractor("paper", {"templates.share": 0.01}, device="cpu")
record_changes("extractor")
for chunk in extractor.stream(iter(frames), detections="boxes.txt"):
    record_changes("between chunks")
with torch.autocast("cpu", torch.bfloat16):
    volumes = extractor(frames, detections="boxes.txt")
record_changes("call")
# A tensor made in inference mode could not be a training target.
(logits * volumes.labels(0, 4)).sum().backward()
print(json.dumps({"changed": changed, "slow_imports": slow_imports, "ids": volumes.ids}))
"""


def test_global_state_is_unchanged(tmp_path):
    process = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True)
    assert process.stderr.decode() == ""
    assert json.loads(process.stdout) == {"changed": [], "slow_imports": [], "ids": [1]}
