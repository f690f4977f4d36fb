"""Values to payloads and back, so that what arrives behaves as the script's own does.

`pickling` is the way in. It asks a file for each kind of object that a plain copy would get wrong: `by_value` and
`classes` for the script's code, `generators` and `streams` for random numbers, and `sentinels`, `caches` and `buffers`.
`overlaps` finds the arguments that their function holds too, and `held` makes them the same objects again.

Two things only save time, and give way to a plain pickle wherever a result could tell. `functions` reuses the pickle of
code for as long as its `survey` holds, which `places` tests. `columns` packs many small values of one shape.
"""
