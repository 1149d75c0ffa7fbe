"""`python -m tests.editing.tutorial_notebook` writes docs/tutorial.ipynb from docs/tutorial.md."""

import json
import re
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
NOTEBOOK = DOCS / "tutorial.ipynb"
_OPENING = """Each
`%%tile` cell makes variables of its kernels. For the shell commands, save the kernels in `tutorial.tile`.

```python
%load_ext tilec
```
"""


def notebook():
    text = (DOCS / "tutorial.md").read_text(encoding="utf-8")
    text, found = re.subn(r"Each\s+`tile` block.*?\n(?=\n)", _OPENING, text, count=1, flags=re.S)
    assert found, "the tutorial's opening has changed"
    pieces = re.split(r"^```(tile|python)\n(.*?)^```$", text, flags=re.M | re.S)
    sources = [("markdown", pieces[0])]
    for language, code, prose in zip(pieces[1::3], pieces[2::3], pieces[3::3]):
        python = re.sub(r"kernels = tilec\.load.*\n|\bkernels\.", "", code)
        sources += [("code", f"%%tile\n{code}" if language == "tile" else python), ("markdown", prose)]
    cells = [
        {"cell_type": kind, "metadata": {}, "source": source.strip().splitlines(keepends=True)}
        | ({"execution_count": None, "outputs": []} if kind == "code" else {})
        for kind, source in sources
        if source.strip()
    ]
    metadata = {"kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"}}
    whole = {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 4}
    return json.dumps(whole, indent=1, ensure_ascii=False) + "\n"


if __name__ == "__main__":
    NOTEBOOK.write_text(notebook(), encoding="utf-8")
