"""The environment for `packages=`: `building` finds it on a machine, or has `builder` make it there."""
