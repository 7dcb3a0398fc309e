"""The reference of all keys. `python -m transformer.config.reference PAGE` rewrites it in PAGE."""

import ast
import functools
import inspect
import itertools
import json
import sys
from pathlib import Path

from transformer.config.schema import all_keys

HEADING = "## Keys\n\n"


def key_table() -> str:
    """Markdown tables of every key, made from the dataclasses' attribute docstrings."""
    sections: dict[str, list[str]] = {}
    for dotted, owner, key in all_keys():
        if key.section and not key.nullable:
            continue
        is_word = isinstance(key.default, str) and key.default
        default = key.default if is_word else json.dumps(key.default)
        cells = [f"`{dotted}`", f"`{default}`", key.describe(), _docstrings(owner)[key.name]]
        title = f"`{dotted.partition('.')[0]}`" if "." in dotted else "The run"
        header = [f"### {title}", "", "| Key | Default | Takes | Meaning |", "|---|---|---|---|"]
        row = " | ".join(cell.replace("|", r"\|") for cell in cells)
        sections.setdefault(title, header).append(f"| {row} |")
    return "\n\n".join("\n".join(rows) for rows in sections.values()) + "\n"


@functools.cache
def _docstrings(kind: type) -> dict[str, str]:
    definition = ast.parse(inspect.getsource(kind)).body[0]
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(after.value).split())
        for field, after in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


if __name__ == "__main__":
    page = Path(sys.argv[1])
    introduction = page.read_text(encoding="utf-8").partition(HEADING)[0]
    page.write_text(introduction + HEADING + key_table(), encoding="utf-8")
