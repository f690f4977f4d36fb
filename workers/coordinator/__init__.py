"""Workers, launches and the queue of calls. It opens no payload, and needs none of the user's packages."""

import managers

if not hasattr(managers, "exports"):
    raise ImportError(f"{managers!r} hides the `managers` package of hpc-workers. Rename that file or folder.")
