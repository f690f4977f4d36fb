"""Other libraries' interfaces on top of the public names: `concurrent.futures`, joblib and Hydra.

Hydra finds a plug-in only in `hydra_plugins`, so the launcher is there, and only its worker's side is here.
"""
