"""The environment for `packages=`: `building` finds it on a machine, or has `managers.packages.builder` make it."""
