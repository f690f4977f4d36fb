"""Entering a snapshot, on a worker.

A runner imports a module itself, from the source that the `finder` gets. Its `ModuleCopy` then makes it equal to the
script's table. It keeps its own objects where their digests agree, and the writes of `everywhere` where those are
later. Modules of another snapshot are set aside whole (`versions`). `placing` puts the files of `include=` in place.
`additions` drops what calls have added to the script's classes, once that may be out of date.
"""
