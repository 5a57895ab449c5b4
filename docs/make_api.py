"""Write docs/api.md from the docstrings: `python docs/make_api.py`."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
MODULES = ("hvx", "hvx.ops", "hvx.nn", "hvx.data")
HEADER = """# API reference

`python docs/make_api.py` writes this page from the docstrings, whose examples run as tests.
[library.md](library.md) is the guide, and lists the rules that every op follows."""


def convert_docstring(docstring: str | None) -> str:
    """Convert a Google-style docstring's sections to Markdown lists and code blocks."""

    def convert_section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title == "Example":
            return f"```pycon\n{body}\n```\n"
        if title == "Returns":
            return f"Returns: {body}\n"
        body = re.sub(r"^(\w+(?:, \w+)*):", r"- `\1`:", body, flags=re.MULTILINE)
        return f"{title}:\n\n{body.replace('    ', '  ')}\n"

    heading = r"^(Args|Attributes|Returns|Example):\n((?:    .*\n?)+)"
    return re.sub(heading, convert_section, docstring or "", flags=re.MULTILINE).strip()


def format_signature(name: str, function: ast.FunctionDef) -> str:
    """Format from the AST, which unlike `inspect.signature` is the same in every Python version."""
    text = ast.unparse(function.args)
    text = re.sub(r"(?<=[:|] )'(\w+)'", r"\1", re.sub(r"^(self|cls)(, )?", "", text))
    returns = ast.unparse(function.returns).strip("'") if function.returns else "None"
    line = f"{name}({text})" + ("" if returns == "None" else f" -> {returns}")
    lines = textwrap.fill(line.replace(": ", ":\0"), 100, subsequent_indent="    ")
    return "```python\n" + lines.replace("\0", " ") + "\n```"


def format_entry(module: str, name: str) -> Iterator[str]:
    [node] = ast.parse(inspect.getsource(getattr(import_module(module), name))).body
    assert isinstance(node, ast.FunctionDef | ast.ClassDef)
    yield f"### {module}.{name}"
    methods = {child.name: child for child in node.body if isinstance(child, ast.FunctionDef)}
    if isinstance(node, ast.FunctionDef):
        yield format_signature(name, node)
    elif "Args:" in (ast.get_docstring(node) or ""):
        yield format_signature(name, methods["__init__"])
    elif fields := [ast.unparse(child) for child in node.body if isinstance(child, ast.AnnAssign)]:
        yield "\n".join(["```python", *fields, "```"])
    yield convert_docstring(ast.get_docstring(node))
    for method in methods.values() if isinstance(node, ast.ClassDef) else ():
        label, text = f"{name}.{method.name}", convert_docstring(ast.get_docstring(method))
        if "property" in map(ast.unparse, method.decorator_list):
            yield f"`{label}`" + (f": {text}" if text else "")
        elif method.name == "__call__" or not method.name.startswith("_"):
            yield from (format_signature(label, method), text)


def build_reference() -> str:
    parts = [HEADER]
    for module in map(import_module, MODULES):
        anchor = module.__name__.replace(".", "")
        links = ", ".join(f"[{name}](#{anchor}{name.lower()})" for name in module.__all__)
        parts += [f"## {module.__name__}", convert_docstring(module.__doc__), links]
        parts += [part for name in module.__all__ for part in format_entry(module.__name__, name)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build_reference(), encoding="utf-8")
