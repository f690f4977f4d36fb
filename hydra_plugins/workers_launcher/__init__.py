"""`hydra/launcher=workers`: a multirun on one group of workers, which stays up for the whole sweep.

Hydra imports this in every application, so it imports `workers` and `managers` only once it is chosen.
"""

import logging
import os
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hydra.core.config_store import ConfigStore
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, setup_globals
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict

if TYPE_CHECKING:
    from managers import ClusterManager
    from workers import Cluster

_log = logging.getLogger(__name__)
_SETTINGS = ("manager", "queue", "n", "timeout", "retries")
_USUAL_OPTIONS = ("cpus", "gpus", "memory", "time", "partition", "account", "python", "setup", "via")
"""Hydra wants a `+` before any other."""

# A worker gets the script's store before Hydra looks for plug-ins there, and Hydra 1.4 objects to a second entry.
if "workers.yaml" not in ConfigStore.instance().repo.get("hydra", {}).get("launcher", {}):
    ConfigStore.instance().store(
        group="hydra/launcher",
        name="workers",
        node={"_target_": f"{__name__}.WorkersLauncher", **dict.fromkeys(_SETTINGS + _USUAL_OPTIONS)},
        provider="hpc-workers",
    )


class WorkersLauncher(Launcher):
    """Takes `manager` or `queue` by name, that manager's options, and `timeout` and `retries` as for `pmap`."""

    def __init__(self, **settings: Any) -> None:
        given: dict[str, Any] = {
            name: OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
            for name, value in settings.items()
            if value is not None
        }
        self._policy: dict[str, Any] = {name: given.pop(name) for name in ("timeout", "retries") if name in given}
        if isinstance(self._policy.get("timeout"), str):
            from managers.units import parse_duration

            self._policy["timeout"] = parse_duration("timeout", self._policy["timeout"])
        self._manager = _manager_of(given)
        self._cluster: Cluster | None = None

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._context, self._task, self._config = hydra_context, task_function, config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        from workers.integrations.hydra_runs import HydraRun

        setup_globals()
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)
        os.makedirs(self._config.hydra.sweep.dir, exist_ok=True)
        _log.info("Launching %d jobs on %r", len(job_overrides), self._manager)
        configs = [
            self._config_of(number, overrides) for number, overrides in enumerate(job_overrides, initial_job_idx)
        ]
        run = HydraRun(self._context, self._task, Singleton.get_state())
        # A job that fails, or takes its worker down, must not stop the others: the sweeper decides what follows.
        endings: list[Any] = self._workers().pmap(
            run, configs, batch_size=1, on_error=lambda error: error, **self._policy
        )
        return [
            ending if isinstance(ending, JobReturn) else _failure(config, ending)
            for config, ending in zip(configs, endings, strict=True)
        ]

    def _config_of(self, number: int, overrides: Sequence[str]) -> DictConfig:
        _log.info("\t#%d : %s", number, " ".join(filter_overrides(overrides)))
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id, config.hydra.job.num = str(number), number
        return config

    def _workers(self) -> "Cluster":
        """Hydra does not tell a launcher which batch is the last, so the workers go when it does, or at exit."""
        from workers import Cluster
        from workers.threads import in_background

        if self._cluster is None:
            cluster = Cluster()
            weakref.finalize(self, in_background, cluster.close).atexit = False
            cluster.add_workers(self._manager, min_workers=1)
            self._cluster = cluster
        return self._cluster


def _manager_of(options: dict[str, Any]) -> "ClusterManager":
    from managers import find_manager, from_queue

    if "manager" in options and "queue" in options:
        raise ValueError("Give hydra.launcher.manager or hydra.launcher.queue, not both: a queue names its manager.")
    if "queue" in options:
        return from_queue(options.pop("queue"), **options)
    return find_manager(options.pop("manager", "local"))(**options)


def _failure(config: DictConfig, error: Exception) -> JobReturn:
    task = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    failed = JobReturn(
        overrides=list(config.hydra.overrides.task),
        cfg=task,
        hydra_cfg=OmegaConf.masked_copy(config, "hydra"),
        task_name=config.hydra.job.name,
        status=JobStatus.FAILED,
    )
    failed.return_value = error
    return failed
