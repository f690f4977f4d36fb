"""One job of a Hydra multirun, on a worker. It is here, not in the plug-in, so that a worker needs only Hydra."""

from dataclasses import dataclass
from typing import Any

from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, run_job, setup_globals
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


@dataclass
class HydraRun:
    context: HydraContext
    task: TaskFunction
    singletons: Any
    """Hydra's global state in the driver, with OmegaConf's resolvers."""

    def __call__(self, config: DictConfig) -> JobReturn:
        Singleton.set_state(self.singletons)
        setup_globals()
        ending = run_job(
            task_function=self.task,
            config=config,
            job_dir_key="hydra.sweep.dir",
            job_subdir_key="hydra.sweep.subdir",
            hydra_context=self.context,
        )
        if ending.status is JobStatus.FAILED:  # raised, it keeps its traceback and can be retried
            raise ending._return_value
        return ending
