"""Programs and files as items: `File`, `folder=` and `Command`.

A file or a folder travels as one stream of bytes (`trees`), which its receiver pulls piece by piece. Inputs go from
`sending` to a host's `cache`, and outputs from `returning` to the caller's `inbox`, or to an `outbox` while no script
is there. Workers load these modules only when they meet one of the three.
"""
