"""Workers on Slurm."""

from managers.slurm.manager import SlurmManager

__all__ = ["SlurmManager"]
