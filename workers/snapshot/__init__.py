"""The snapshot: a call sees the script's code, module data, settings and variables as they were when it was made.

A snapshot is a `Manifest` and the parts that it names by digest. Nothing in it ever changes. A call carries only the
manifest's digest, and a runner fetches the parts that it needs. A named cluster keeps them in its folder, a job in a
file.

`taking` is the script's side, `entering` the worker's, and the files here serve both. `guesses` is all that reads
source text: which differences between two imports are the host's, which globals are set up on first use, who
assigns an attribute, and which imports register something with a library.
With `prefetch`, a runner that imports several modules asks for many at once.
Those answers last for one call, and a runner asks again if it can see that the file has changed.
"""
