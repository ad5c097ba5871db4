"""Hands a job's tasks to the Hydra launcher that the user chose."""

import contextlib
import copy
import os
import pickle
import shutil
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from hydra.core.plugins import Plugins
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hookrun.common.messages import log
from hookrun.common.schema import Run
from hookrun.config.hydra_private import hydra_globals, launcher_context
from hookrun.config.keys import escape
from hookrun.errors import BadInput, HookrunError, RunFailed, explain
from hookrun.runner.machine import tune_process, visible_cores

if TYPE_CHECKING:  # importing the job imports torch, which a worker must not do before it is set up
    from hookrun.job.launch import Review, Task

_NO_LOGGING = {"version": 1, "root": None}
_SUBMITIT_CLUSTERS = {"LocalLauncher": "local", "SlurmLauncher": "slurm"}
_GPUS = "CUDA_VISIBLE_DEVICES"


@contextlib.contextmanager
def job_settings(config: DictConfig) -> Iterator[None]:
    """Applies `hydra.job.env_set` within the block, and says which of Hydra's settings have no effect."""
    if config.hydra.job.chdir:
        log.warning("hydra.job.chdir has no effect: relative paths always start at the folder where you type them.")
    if config.hydra.callbacks:
        log.warning("hydra.callbacks has no effect: hookrun calls none of them.")
    wanted = _environment(config, 0)
    before = {name: os.environ.get(name) for name in wanted}
    _set_environment(wanted)
    try:
        yield
    finally:
        _set_environment(before)


def _environment(config: DictConfig, task: int) -> dict[str, str | None]:
    if not config.hydra.job.env_set:
        return {}
    config = copy.deepcopy(config)
    config.hydra.job.num, config.hydra.job.id = task, str(task)
    return {name: str(value) for name, value in _resolved(config, config.hydra.job.env_set).items()}


def _resolved(config: DictConfig, node: DictConfig) -> dict[str, Any]:
    try:
        with hydra_globals(config):
            return cast(dict[str, Any], OmegaConf.to_container(node, resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        raise BadInput(f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}") from None


def _set_environment(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def launch_job(runs: Sequence[Run], config: DictConfig, command: str) -> Path | None:
    """Run the job. `config` holds the `hydra` node. Returns the file, or None if other shards have yet to finish."""
    launcher, shards = config.hydra.launcher, runs[0].config.shards
    kind = str(launcher._target_).rpartition(".")[2]
    if kind == "SlurmLauncher" and not (shutil.which("sbatch") and shutil.which("srun")):
        raise BadInput("This machine has no SLURM. Use hydra/launcher=joblib or submitit_local here.")

    from hookrun.job import Launcher, run_job

    if kind == "BasicLauncher":
        return run_job(runs, command=command)
    parallel = 1
    if kind == "JoblibLauncher":
        # More workers than shards would only start, and hold memory, for nothing.
        wanted = launcher.n_jobs if launcher.n_jobs > 0 else visible_cores() + 1 + launcher.n_jobs
        launcher.n_jobs = parallel = max(1, min(wanted, shards if shards > 1 else len(runs)))
    elif kind == "LocalLauncher":
        parallel = shards if shards > 1 else min(len(runs), visible_cores())
    start = partial(_submit, _SUBMITIT_CLUSTERS[kind], parallel) if kind in _SUBMITIT_CLUSTERS else _through_hydra
    logs = Path(f"{runs[0].config.output}.logs")
    launch = partial(_launch, start, config, logs)
    return run_job(runs, command=command, launcher=Launcher(launch, parallel, logs))


def _launch(start: Callable[..., None], config: DictConfig, logs: Path, tasks: list["Task"], review: "Review") -> None:
    config = copy.deepcopy(config)
    config.hydra.sweep.dir = escape(str(logs.absolute()))
    try:
        start(config, [pickle.dumps(task) for task in tasks], review)
    except HookrunError:
        raise
    except Exception as error:
        where = f" Its logs are in {logs}." if any(logs.rglob("*.*")) else ""
        raise RunFailed(f"The launcher failed: {explain(error)}.{where} Finished work is kept.") from error
    finally:
        with contextlib.suppress(OSError):
            logs.rmdir()


def _submit(cluster: str, parallel: int, config: DictConfig, tasks: list[bytes], review: "Review") -> None:
    from hookrun.job.cluster import run_tasks

    settings = _resolved(config, config.hydra.launcher)
    if settings["nodes"] * settings["tasks_per_node"] > 1:
        log.warning("hydra.launcher.nodes and tasks_per_node have no effect: a shard is one process. Raise shards=.")
    # Unless it is asked for some, submitit hides this machine's GPUs from its tasks.
    gpus = {_GPUS: os.environ.get(_GPUS)} if cluster == "local" and settings["gpus_per_node"] is None else {}
    submitted = [_Submitted(task, gpus | _environment(config, number)) for number, task in enumerate(tasks)]
    run_tasks(cluster, settings, submitted, parallel if cluster == "local" else len(tasks), review)


@dataclass
class _Submitted:
    """A task as submitit calls it. Warned of its time limit or of a preemption, it stops after the batch in hand."""

    pickled: bytes
    environment: Mapping[str, str | None]

    def __call__(self) -> None:
        import submitit

        warnings: list[int] = []
        # submitit's own handler raises wherever the program is, and a dataset would take that for a bad sample.
        for name in ("TERM", submitit.JobEnvironment.USR_SIG):
            signal.signal(getattr(signal, f"SIG{name}"), lambda number, _: warnings.append(number))
        _set_environment(self.environment)
        tune_process()
        pickle.loads(self.pickled)(lambda: bool(warnings))


def _through_hydra(config: DictConfig, tasks: list[bytes], review: "Review") -> None:
    from hookrun.job.launch import KILLED

    hydra = config.hydra
    hydra.sweep.subdir, hydra.output_subdir = ".", None
    hydra.hydra_logging, hydra.job_logging, hydra.job.chdir = _NO_LOGGING, _NO_LOGGING, False
    OmegaConf.update(config, "task", 0, force_add=True)
    numbers = list(range(len(tasks)))
    with hydra_globals():
        launcher = Plugins.instance().instantiate_launcher(launcher_context(_TaskNumbers()), _Tasks(tasks), config)
        while numbers:
            with contextlib.suppress(BrokenExecutor):  # a worker was killed, and took the pool with it
                for outcome in launcher.launch([[f"task={number}"] for number in numbers], initial_job_idx=0):
                    if isinstance(failure := outcome.return_value, BaseException):
                        raise failure
            numbers = review(dict.fromkeys(numbers, KILLED))


class _TaskNumbers:
    """Stands for Hydra's config loader in a worker: a task carries its runs, so there is nothing to compose."""

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        config = copy.deepcopy(master_config)
        config.task = int(sweep_overrides[0].removeprefix("task="))
        return config


class _Tasks:
    """The task function. Its tasks stay pickled until the worker is tuned, since loading them imports torch."""

    def __init__(self, pickled: list[bytes]) -> None:
        self.pickled = pickled

    def __call__(self, config: DictConfig) -> BaseException | None:
        tune_process()
        try:
            pickle.loads(self.pickled[config.task])(lambda: False)
        except HookrunError as error:
            return error  # returned, since Hydra prints a line of its own for one that is raised
        except Exception as error:
            return RunFailed(explain(error))
        return None
