"""Microsoft HPC Pack."""

from managers.hpcpack.manager import HPCPackManager

__all__ = ["HPCPackManager"]
