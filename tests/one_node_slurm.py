"""A real Slurm with one node. It listens on the loopback of a network namespace of its own, so nothing can reach it."""

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
CLIENTS = ["sbatch", "scancel", "scontrol", "squeue", "sinfo"]

CONFIGURATION = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={0}/munge.socket,cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd.pid
MailProg=/bin/true
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 State=UNKNOWN
PartitionName=test Nodes=localhost Default=YES MaxTime=INFINITE State=UP
"""

# Slurm resolves no name unless some address other than 127.0.0.1 exists.
DAEMONS = """\
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo
hostname localhost
munged --foreground --force --key-file="$1/munge.key" --socket="$1/munge.socket" --pid-file="$1/munge.pid" \
  --seed-file="$1/munge.seed" &
until [ -S "$1/munge.socket" ]; do sleep 0.1; done
slurmctld -D &
slurmd -D &
wait
"""

# The namespace of process ids takes the daemons and every job with it when it ends.
UNSHARE = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]


def obstacle():
    """Why it cannot run here, or None."""
    for program in ["slurmctld", "slurmd", "munged", "ip", "unshare", "nsenter", *CLIENTS]:
        if not shutil.which(program, path=PATH):
            return f"needs {program} (apt: slurm-wlm munge iproute2)"
    if os.geteuid() != 0:
        return "needs root to start Slurm in a network namespace"
    done = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    return f"cannot make a namespace: {done.stderr.strip()}" if done.returncode else None


class Slurm:
    """`bin` holds the client programs, wrapped to run inside the namespace."""

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="slurm"))  # A socket's path must be short.
        self.bin = self.folder / "bin"
        for name in ["bin", "state", "spool"]:
            (self.folder / name).mkdir()
        (self.folder / "munge.key").write_bytes(os.urandom(128))
        (self.folder / "munge.key").chmod(0o600)
        configuration = self.folder / "slurm.conf"
        configuration.write_text(CONFIGURATION.format(self.folder))
        with open(self.folder / "log", "w") as log:
            environment = {"PATH": PATH, "SLURM_CONF": str(configuration)}
            command = [*UNSHARE, "bash", "-c", DAEMONS, "bash", self.folder]
            self.daemons = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        try:
            self._wait_for_node(configuration)
        except BaseException:
            self.__exit__()
            raise
        return self

    def _wait_for_node(self, configuration):
        for name in CLIENTS:
            enter = ["env", f"SLURM_CONF={configuration}", "nsenter", f"--target={self.daemons.pid}", "--net", "--uts"]
            command = shlex.join([*enter, shutil.which(name, path=PATH)])
            (self.bin / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (self.bin / name).chmod(0o755)
        deadline = time.monotonic() + 60
        # The socket shows that the namespace exists, before which a client would be in the host's.
        while not (self.folder / "munge.socket").exists() or self("sinfo", "-h", "-o%T", check=False) != "idle":
            assert time.monotonic() < deadline and self.daemons.poll() is None, (self.folder / "log").read_text()
            time.sleep(0.2)

    def __call__(self, program, *arguments, check=True):
        command = [self.bin / program, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=check).stdout.strip()

    def __exit__(self, *_):
        self.daemons.send_signal(signal.SIGKILL)
        self.daemons.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
