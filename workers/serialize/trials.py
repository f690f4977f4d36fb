"""Optuna's trials. One whose study is kept in memory takes a copy of that study along, and writes to the copy."""

from typing import Any

from workers.observe.notices import notify_once


def warn_if_lost(trial: Any) -> None:
    if type(getattr(trial, "storage", None)).__name__ == "InMemoryStorage":
        notify_once(
            "optuna trial",
            "an Optuna trial was sent to another process with a copy of its study, so the parameters that it suggests"
            " there, and all that it reports, never reach your study. Call `trial.suggest_...` in the script and send"
            " the values, or give the study a `storage` that all processes share.",
        )
