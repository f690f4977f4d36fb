"""Progress bars: a widget in a notebook that has ipywidgets, and a line of text anywhere else."""

import warnings
from typing import Any


def progress_bar(**options: Any) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # text is fine, and the user never asked for tqdm
        from tqdm.auto import tqdm
    return tqdm(**options)
