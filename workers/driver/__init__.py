"""The user's side: launches, dispatch, logs, and the services that workers ask for."""

import managers

if not hasattr(managers, "_HOMES"):
    raise ImportError(f"{managers!r} hides the `managers` package of hpc-workers. Rename that file or folder.")
