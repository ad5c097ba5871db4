"""A real SLURM of one node, on the loopback address, from Debian's slurmctld, slurmd, slurm-client and munge."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

CAN_START = all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))) and os.geteuid() == 0

_CONFIG = """
ClusterName=one
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={home}/munge.socket
SlurmUser=root
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=16000
PartitionName=main Nodes=ALL Default=YES State=UP
"""


@contextmanager
def one_node():
    """Yields the path for `SLURM_CONF`. There is no accounting, so `sacct` fails, as it does on some clusters."""
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        home.chmod(0o755)
        with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
            ports = [server.getsockname()[1] for server in (first, second)]
        config = home / "slurm.conf"
        config.write_text(_CONFIG.format(host=socket.gethostname().partition(".")[0], home=home, ports=ports))
        environment = os.environ | {"SLURM_CONF": str(config)}

        def ask(*command):
            return subprocess.run(command, env=environment, capture_output=True, text=True).stdout.strip()

        def start(*command):
            daemon = stack.enter_context(subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL))
            stack.callback(daemon.terminate)

        ask("mungekey", "--create", f"--keyfile={home}/munge.key")
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "--foreground", "--force", *(f"--{flag}={home}/munge.{end}" for flag, end in files.items()))
        _wait_until((home / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        _wait_until(lambda: ask("sinfo", "--noheader", "--format=%T") == "idle")
        try:
            yield config
        finally:
            ask("scancel", "--partition=main")
            _wait_until(lambda: not ask("squeue", "--noheader"))


def _wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "SLURM did not answer"
        time.sleep(0.2)
