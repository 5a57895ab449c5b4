"""Write results.md. Each task replaces its sections and leaves the others unchanged."""

import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table. Floats get three decimals, and other cells go through `str`."""

    def format_row(cells: Sequence[object]) -> str:
        return "".join(f"|{c:.3f}" if isinstance(c, float) else f"|{c}" for c in cells) + "|"

    return "\n".join(map(format_row, [header, ["---"] * len(header), *rows]))


def write_sections(directory: Path, blocks: Iterable[str], provenance: str) -> None:
    """Replace the sections of results.md that have the same titles, and append new ones.

    Args:
        blocks: paragraphs and tables. A block that begins with `## ` starts a section.
        provenance: the command and the environment, appended to each section.
    """
    directory.mkdir(parents=True, exist_ok=True)
    page = directory / "results.md"
    preamble, *old = _split_sections(page.read_text("utf-8") if page.exists() else "# Results")
    new = [f"{section}\n\n{provenance}" for section in _split_sections("\n\n".join(blocks))[1:]]
    by_title = {section.partition("\n")[0]: section for section in old + new}
    page.write_text("\n\n".join([preamble, *by_title.values()]) + "\n", "utf-8")


def _split_sections(text: str) -> list[str]:
    return [section.strip() for section in re.split(r"(?m)^(?=## )", text)]


def describe_environment(device_name: str) -> str:
    """Return the hvx version, hardware, network precision and torch version."""
    # Imported here, because `score` without publish= does not need torch.
    import torch

    from hvx.runtime import engine
    from hvx.runtime.hardware import choose_device, choose_network_dtype

    device = choose_device(device_name)
    precision = str(choose_network_dtype(device)).removeprefix("torch.")
    if engine.is_available(device):
        precision = f"int8 (peers {precision})"
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        cpuinfo = Path("/proc/cpuinfo")
        names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
        name = names[0] if names else platform.processor()
        capability, thread_count = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
        hardware = f"{name} ({capability}), {thread_count} thread{'s' * (thread_count > 1)}"
    torch_version = torch.__version__.partition("+")[0]
    return f"hvx {version('hvx')}, {hardware}, {precision}, torch {torch_version}"
