"""Executes the notebooks. With `--write`, their new outputs replace the committed ones."""

import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"


def run(path):
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        options = {"timeout": 600, "record_timing": False, "store_widget_state": False, "coalesce_streams": True}
        NotebookClient(notebook, resources={"metadata": {"path": folder}}, **options).execute()
    if "--write" in sys.argv:
        nbformat.write(notebook, path)
    print(f"ran {path.name}", flush=True)


def main():
    os.environ["OMP_NUM_THREADS"] = "1"
    names = [name for name in sys.argv[1:] if name != "--write"]
    with ProcessPoolExecutor(2) as pool:
        list(pool.map(run, [FOLDER / name for name in names] or sorted(FOLDER.glob("*.ipynb"))))


if __name__ == "__main__":
    main()
