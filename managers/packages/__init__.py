"""What `packages=` asks for. `wanted`, `installed` and `own` read it in the user's process.

`builder` and `stamps` are stand-alone programs, which `managers.environments` runs on the far side.
"""
