"""Tasks under submitit, on SLURM or on this machine. Each is followed to its own end, whatever becomes of the others.

Hydra's launcher for submitit gives up at the first task that fails, and waits for ever on a killed one where SLURM
keeps no accounts. So only its settings are used.
"""

import getpass
import os
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from hookrun.errors import BadInput
from hookrun.job.launch import KILLED, Ending, Review

_OF_EVERY_CLUSTER = ("name", "timeout_min", "mem_gb", "cpus_per_task", "gpus_per_node", "stderr_to_stdout")
_LONGEST_PAUSE = 30.0  # seconds between two questions to SLURM, whose controller everybody shares
_OUT_OF_TIME = Ending("was stopped early, as at its time limit. Raise hydra.launcher.timeout_min")
_ENDINGS = {
    "COMPLETED": _OUT_OF_TIME,  # it stopped when it was warned
    "TIMEOUT": _OUT_OF_TIME,
    "OUT_OF_MEMORY": Ending("was killed for lack of memory. Raise hydra.launcher.mem_gb, or lower batch_size"),
    "FAILED": KILLED,
    "PREEMPTED": Ending("was preempted"),
    "NODE_FAIL": Ending("lost its node"),
    "BOOT_FAIL": Ending("lost its node"),
    "DEADLINE": Ending("missed its deadline", is_final=True),
    "CANCELLED": Ending("was cancelled", is_final=True),
}


def run_tasks(
    cluster: str, settings: Mapping[str, Any], tasks: Sequence[Callable[[], object]], at_once: int, review: Review
) -> None:
    """Run the tasks, and again those that `review` names. `settings` are those under `hydra.launcher`."""
    executor, most_repeats = _executor(cluster, settings), settings.get("max_num_timeout")
    queue = _SlurmQueue() if cluster == "slurm" else _LocalQueue()
    waiting, starts, began = list(range(len(tasks))), Counter[int](), time.monotonic()
    running: dict[int, submitit.Job[Any]] = {}
    try:
        while waiting or running:
            room = at_once - len(running)
            starting, waiting, ended = waiting[:room], waiting[room:], {}
            starts.update(starting)
            try:
                jobs = executor.submit_array([tasks[number] for number in starting]) if starting else []
                running |= zip(starting, jobs, strict=True)
            except FailedJobError as error:
                reason = " ".join(str(error).split())[:400].rstrip(".")
                if starts.total() == len(starting):
                    raise BadInput(f"SLURM refused the job: {reason}. Check the hydra.launcher keys.") from None
                ended = dict.fromkeys(starting, Ending(f"could not be submitted again: {reason}", is_final=True))
            time.sleep(queue.pause(time.monotonic() - began))
            for number, ending in queue.ended(running).items():
                del running[number]
                is_spent = bool(most_repeats and starts[number] > most_repeats)
                ended[number] = ending._replace(is_final=ending.is_final or is_spent)
            waiting += review(ended) if ended else []
    finally:
        queue.cancel(running)


def _executor(cluster: str, settings: Mapping[str, Any]) -> submitit.AutoExecutor:
    executor = submitit.AutoExecutor(settings["submitit_folder"], cluster)
    for_hookrun = ("_target_", "submitit_folder", "max_num_timeout", "nodes", "tasks_per_node")
    if settings.get("signal_delay_s", 0) >= 60 * settings["timeout_min"]:  # the warning would come at the start
        settings = {**settings, "signal_delay_s": int(15 * settings["timeout_min"])}
    executor.update_parameters(
        nodes=1,
        tasks_per_node=1,
        **{
            key if key in _OF_EVERY_CLUSTER else f"{cluster}_{key}": value
            for key, value in settings.items()
            if key not in for_hookrun and value is not None
        },
    )
    return executor


class _LocalQueue:
    def pause(self, _: float) -> float:
        return 0.2

    def ended(self, running: Mapping[int, submitit.Job[Any]]) -> dict[int, Ending]:
        done = {number: job for number, job in running.items() if job.done()}
        return {number: _OUT_OF_TIME if job.paths.result_pickle.exists() else KILLED for number, job in done.items()}

    def cancel(self, running: Mapping[int, submitit.Job[Any]]) -> None:
        """They have all started, and stop when their launcher's lease goes."""


class _SlurmQueue:
    def __init__(self) -> None:
        self._seen: set[str] = set()

    def pause(self, elapsed: float) -> float:
        return min(max(elapsed / 20, 1.0), _LONGEST_PAUSE)

    def ended(self, running: Mapping[int, submitit.Job[Any]]) -> dict[int, Ending]:
        listed, ended = self._states(), {}
        self._seen.update(listed or ())
        for number, job in running.items():
            if listed is not None and job.job_id in self._seen:
                state = listed.get(job.job_id, "FAILED")  # SLURM forgets a job some minutes after its end
                ending = _ENDINGS.get(state)
            elif job.done():  # by its result, or by SLURM's accounts
                ending = _ENDINGS.get(job.state.split()[0], _OUT_OF_TIME)
            else:
                continue
            if ending:
                ended[number] = ending
        return ended

    def cancel(self, running: Mapping[int, submitit.Job[Any]]) -> None:
        if running:
            _ask("scancel", *{job.job_id.partition("_")[0] for job in running.values()})

    def _states(self) -> dict[str, str] | None:
        options = ("--all", "--array", "--noheader", "--states=all", "--format=%i|%T", f"--user={getpass.getuser()}")
        listing = _ask("squeue", *options)
        return None if listing is None else dict(line.split("|", 1) for line in listing.split() if "|" in line)


def _ask(*command: str) -> str | None:
    """What one of SLURM's commands prints, without the filters that the user set for it. None if it fails."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120, env=environment).stdout
    except (OSError, subprocess.SubprocessError):
        return None
