"""Hands a job's tasks to the Hydra launcher that the user chose."""

import contextlib
import copy
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from hydra.core.plugins import Plugins
from omegaconf import DictConfig, OmegaConf

from hookrun.common.schema import Run
from hookrun.config.hydra_private import hydra_globals, launcher_context
from hookrun.config.keys import escape
from hookrun.errors import BadInput, HookrunError, RunFailed, explain
from hookrun.runner.machine import tune_process, visible_cores

_NO_LOGGING = {"version": 1, "root": None}


def launch_job(runs: Sequence[Run], config: DictConfig, command: str) -> Path | None:
    """Run the job. `config` holds the `hydra` node. Returns the file, or None if other shards have yet to finish."""
    from hookrun.job import Launcher, run_job

    launcher = config.hydra.launcher
    kind = str(launcher._target_).rpartition(".")[2]
    if kind == "BasicLauncher":
        return run_job(runs, command=command)
    shards = runs[0].config.shards
    if kind == "JoblibLauncher":
        # More workers than shards would only start, and hold memory, for nothing.
        wanted = launcher.n_jobs if launcher.n_jobs > 0 else visible_cores() + 1 + launcher.n_jobs
        launcher.n_jobs = parallel = max(1, min(wanted, shards if shards > 1 else len(runs)))
    else:
        parallel = shards if kind == "LocalLauncher" else 1
    launch = partial(_launch, config, Path(f"{runs[0].config.output}.logs"))
    return run_job(runs, command=command, launcher=Launcher(launch, parallel))


def _launch(config: DictConfig, logs: Path, tasks: list[Callable[[], None]]) -> None:
    if not tasks:
        return
    config = copy.deepcopy(config)
    hydra = config.hydra
    hydra.sweep.dir, hydra.sweep.subdir, hydra.output_subdir = escape(str(logs.absolute())), ".", None
    hydra.hydra_logging, hydra.job_logging, hydra.job.chdir = _NO_LOGGING, _NO_LOGGING, False
    OmegaConf.update(config, "task", 0, force_add=True)
    try:
        with hydra_globals():
            context = launcher_context(_TaskNumbers())
            launcher = Plugins.instance().instantiate_launcher(context, _Tasks(pickle.dumps(tasks)), config)
            for outcome in launcher.launch([[f"task={number}"] for number in range(len(tasks))], initial_job_idx=0):
                if isinstance(failure := outcome.return_value, BaseException):
                    raise failure
    except HookrunError:
        raise
    except Exception as error:
        if "srun" in str(error):
            raise BadInput("This machine has no SLURM. Use hydra/launcher=joblib or submitit_local here.") from None
        where = f" Its logs are in {logs}." if any(logs.rglob("*.*")) else ""
        raise RunFailed(f"The launcher failed: {explain(error)}.{where} Finished work is kept.") from error
    finally:
        with contextlib.suppress(OSError):
            logs.rmdir()


class _TaskNumbers:
    """Stands for Hydra's config loader in a worker: a task carries its runs, so there is nothing to compose."""

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        config = copy.deepcopy(master_config)
        config.task = int(sweep_overrides[0].removeprefix("task="))
        return config


class _Tasks:
    """The task function. Its tasks stay pickled until the worker is tuned, since loading them imports torch."""

    def __init__(self, pickled: bytes) -> None:
        self.pickled = pickled

    def __call__(self, config: DictConfig) -> BaseException | None:
        tune_process()
        try:
            pickle.loads(self.pickled)[config.task]()
        except HookrunError as error:
            return error  # returned, since Hydra prints a line of its own for one that is raised
        except Exception as error:
            return RunFailed(explain(error))
        return None
