"""Stored results, and whether they still hold: the one store under journals, named maps and detached jobs.

`uses` follows names from the function, and makes a catalogue of all that it can reach. `keys` names each item by its
arguments. `reuse` judges each stored *version*, a catalogue with a trace, by today's digests and files, and `index`
then finds each item's row. Neither opens a value. The three stores differ only in how they fill the index, and in who
gets the items that are left. `records` and `results` are the format on disk. `former` reads what earlier releases
stored.
"""
