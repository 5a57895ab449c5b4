"""int8 quantization and the engine's cache, on a small network that exports quickly."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from hvx.runtime import engine
from hvx.runtime.int8 import quantize_modules

pytestmark = pytest.mark.skipif(not engine.is_available(torch.device("cpu")), reason="needs x86")


def build_network():
    torch.manual_seed(0)
    parts = nn.Module()
    parts.constant = nn.Buffer(torch.arange(3))
    parts.dense = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8))
    parts.convolutions = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 3, 2))
    # As in a transformer, one channel has outlier activations and proportionally small weights.
    parts.dense[0].weight.data[:, 0] /= 100
    return parts.requires_grad_(False)


def generate_inputs(seed, rows=20):
    torch.manual_seed(seed)
    return torch.randn(2, rows, 32) * torch.tensor([100] + [1] * 31), torch.randn(2, 3, 16, 16)


def build_quantized():
    parts, (tokens, images) = build_network(), generate_inputs(1, 500)
    children = [parts.dense, parts.convolutions]
    quantize_modules(children, lambda: (parts.dense(tokens), parts.convolutions(images)))
    return parts


@pytest.fixture
def create_engine(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    (weights := tmp_path / "weights").mkdir()
    (weights / "model").write_text("1")
    return lambda build, options=(): engine.Engine(build, weights, options, {"dense": (0, (1,))})


def fail_build():
    raise LookupError("unexpected cache miss")


def test_engine_matches_float_network_and_reloads_from_cache(create_engine):
    reference, first, (tokens, images) = (
        build_network(),
        create_engine(build_quantized),
        generate_inputs(2),
    )
    for name, values in [("dense", tokens), ("convolutions", images)]:
        expected, actual = getattr(reference, name)(values), getattr(first, name)(values)
        assert 0 < (actual - expected).norm() < 0.04 * expected.norm()
        assert getattr(create_engine(fail_build), name)(values).equal(actual)
    cached_engine = create_engine(fail_build)
    assert cached_engine.constant.tolist() == [0, 1, 2]
    assert cached_engine.dense(generate_inputs(3, rows=7)[0]).shape == (2, 7, 8)
    with pytest.raises(LookupError):
        cached_engine.convolutions(images[..., :12])


def test_changed_weights_or_options_miss_cache(create_engine, tmp_path):
    create_engine(build_quantized)
    with pytest.raises(LookupError):
        create_engine(fail_build, options=2)
    (tmp_path / "weights" / "model").write_text("22")
    with pytest.raises(LookupError):
        create_engine(fail_build)


def test_unloadable_compiled_model_is_recompiled(create_engine, tmp_path):
    expected = create_engine(build_quantized).dense(generate_inputs(2)[0])
    (compiled,) = tmp_path.rglob("compiled")
    compiled.write_bytes(b"for another CPU")
    assert create_engine(fail_build).dense(generate_inputs(2)[0]).equal(expected)


def test_unwritable_cache_is_skipped(create_engine, tmp_path):
    (tmp_path / "cache").write_text("not a directory")
    assert create_engine(build_quantized).dense(generate_inputs(2)[0]).shape == (2, 20, 8)


@pytest.mark.parametrize("name", ["graph.bin", "graph.xml", "all.safetensors"])
@pytest.mark.parametrize("is_deleted", [True, False])
def test_purged_or_truncated_cache_file_is_rebuilt(create_engine, tmp_path, name, is_deleted):
    expected = create_engine(build_quantized).dense(generate_inputs(2)[0])
    for path in [*tmp_path.rglob(name), *tmp_path.rglob("compiled")]:
        path.unlink() if is_deleted else path.write_bytes(path.read_bytes()[:100])
    assert create_engine(build_quantized).dense(generate_inputs(2)[0]).equal(expected)
    assert create_engine(fail_build).dense(generate_inputs(2)[0]).equal(expected)


def test_full_cache_is_skipped(create_engine, tmp_path):
    resource = pytest.importorskip("resource")
    expected = create_engine(build_quantized, options=1).dense(generate_inputs(2)[0])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
    try:
        actual = create_engine(build_quantized).dense(generate_inputs(2)[0])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert actual.equal(expected)
    assert create_engine(build_quantized).dense(generate_inputs(2)[0]).equal(expected)


def test_cache_permissions_follow_the_umask(create_engine, tmp_path):
    umask = os.umask(0o002)
    try:
        create_engine(build_quantized).dense(generate_inputs(2)[0])
    finally:
        os.umask(umask)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.glob("cache/**/*")}
    assert modes == {(True, 0o775), (False, 0o664)}


def test_concurrent_calls_return_independent_outputs(create_engine):
    shared_engine = create_engine(build_quantized)
    batches = [generate_inputs(seed, rows=2000)[0] for seed in range(4)]
    expected = [shared_engine.dense(batch) for batch in batches] * 50
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(shared_engine.dense, batches * 50))
    assert all(map(torch.equal, actual, expected))


def test_products_do_not_overflow_on_a_cpu_without_vnni(tmp_path):
    program = """
import sys, pathlib, torch
from hvx.runtime.engine import Engine
from hvx.runtime.int8 import quantize_modules
layers = torch.nn.Conv2d(3, 32, 1), torch.nn.ReLU(), torch.nn.Conv2d(32, 16, 1)
parts = torch.nn.ModuleDict({"all": torch.nn.Sequential(*layers)}).requires_grad_(False)
for parameter in parts.parameters():
    parameter.fill_(1)
image = torch.ones(1, 3, 8, 8)
quantize_modules([parts.all], lambda: parts.all(image))
actual = Engine(lambda: parts, pathlib.Path(sys.argv[1]), (), {}).all(image)
assert abs(actual - (32 * 4 + 1)).max() < 2, actual.mean()
"""
    limits = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    environment = os.environ | limits | {"HF_ASSETS_CACHE": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, env=environment)


def test_signals_are_handled_after_engines_are_destroyed(tmp_path):
    program = """
import gc, pathlib, signal, sys, torch
from hvx.runtime.engine import Engine
parts = torch.nn.ModuleDict({"all": torch.nn.ReLU()})
engines = [Engine(lambda: parts, pathlib.Path(sys.argv[1]), n, {}) for n in range(2)]
for n in range(2):
    engines[n].all(torch.ones(1, 1))
while engines:
    del engines[0]
    gc.collect()
signal.signal(signal.SIGINT, lambda *_: sys.exit(7))
signal.raise_signal(signal.SIGINT)
"""
    environment = os.environ | {"HF_ASSETS_CACHE": str(tmp_path / "cache")}
    process = subprocess.run([sys.executable, "-c", program, tmp_path], env=environment)
    assert process.returncode == 7


def test_openvino_telemetry_is_never_imported():
    program = (
        "import sys, torch; from hvx.runtime.engine import _import_openvino;"
        "_import_openvino().convert_model(torch.export.export(torch.nn.ReLU(), (torch.ones(1),)));"
        "assert not [name for name in sys.modules if name.startswith('openvino_telemetry')]"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
