"""A real Slurm. Its head and each node are hosts in namespaces, on a network that nothing else can reach."""

import os
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
CLIENTS = ["sbatch", "scancel", "scontrol", "squeue", "sinfo"]
HEAD = "10.0.0.1"

CONFIGURATION = """\
ClusterName={cluster}
SlurmctldHost=head({head})
SlurmctldPort={port}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
SlurmdTimeout=10
MessageTimeout=4
StateSaveLocation={folder}/{cluster}.state
SlurmdSpoolDir={folder}/%n.spool
SlurmctldPidFile={folder}/{cluster}.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ReturnToService=2
PartitionName=main Nodes=ALL Default=YES DefaultTime=1 MaxTime=12:00:00 State=UP
"""

# Clusters know of each other only through the accounting database.
ACCOUNTED = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost={head}
AccountingStoragePass={folder}/munge.socket
"""
ACCOUNTING = """\
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
DbdHost=head
SlurmUser=root
PidFile={folder}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
"""

ON_HEAD = """\
set -e
ip link set lo up
ip address add {head}/32 dev lo
hostname head
mount --bind hosts /etc/hosts
munged --foreground --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" --pid-file="$PWD/munge.pid" \\
  --seed-file="$PWD/munge.seed" &
until [ -S munge.socket ]; do sleep 0.1; done
if [ -e slurmdbd.conf ]; then
  mariadbd --no-defaults --user=root --datadir="$PWD/mysql" --socket="$PWD/mysql.socket" --skip-grant-tables \\
    --bind-address=127.0.0.1 &
  until [ -S mysql.socket ]; do sleep 0.1; done
  SLURM_CONF=$PWD/slurm.conf slurmdbd -D &
  until ss -Htln sport = 6819 | grep -q .; do sleep 0.1; done
fi
for file in *.cluster; do SLURM_CONF=$PWD/$file slurmctld -D & done
wait
"""

# Its scratch disk goes with it.
ON_NODE = """\
set -e
hostname {node}
mount --bind hosts /etc/hosts
mount -t tmpfs none scratch
touch {node}.up
until ip link set eth0 up 2>/dev/null; do sleep 0.1; done
ip link set lo up
ip address add {address} peer {head} dev eth0
SLURM_CONF=$PWD/{cluster}.cluster slurmd -D &
wait
"""

# The namespace of process ids takes the daemons and every job with it when it ends.
UNSHARE = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]


def obstacle(*more):
    """Why it cannot run here, or None."""
    for program in ["slurmctld", "slurmd", "munged", "ip", "unshare", "nsenter", *CLIENTS, *more]:
        if not shutil.which(program, path=PATH):
            return f"needs {program} (apt: slurm-wlm slurmdbd munge iproute2 mariadb-server-core)"
    if os.geteuid() != 0:
        return "needs root to start Slurm in network namespaces"
    done = subprocess.run([*UNSHARE, "ip", "link", "add", "type", "veth"], env={"PATH": PATH}, capture_output=True)
    return f"cannot make a namespace with a network: {done.stderr.decode().strip()}" if done.returncode else None


class Slurm:
    """Takes each cluster's nodes. `bin` holds the first one's client programs, wrapped to run on the head."""

    def __init__(self, **clusters):
        self.clusters = clusters
        nodes = [node for nodes in clusters.values() for node in nodes]
        self.addresses = {node: f"10.0.0.{2 + number}" for number, node in enumerate(nodes)}
        self.hosts = {}

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="slurm"))  # A socket's path must be short.
        self.bin, self.scratch = self.folder / "bin", self.folder / "scratch"
        try:
            self._configure()
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _write(self, name, content, mode=0o600):
        (self.folder / name).write_text(content)
        (self.folder / name).chmod(mode)

    def _configure(self):
        for name in ["bin", "scratch", "mysql"]:
            (self.folder / name).mkdir()
        self._write("munge.key", os.urandom(64).hex())
        hosts = {"localhost": "127.0.0.1", "head": HEAD, **self.addresses}
        self._write("hosts", "".join(f"{address} {name}\n" for name, address in hosts.items()))
        several = len(self.clusters) > 1
        if several:
            self._write("slurmdbd.conf", ACCOUNTING.format(folder=self.folder))
        for port, (cluster, nodes) in enumerate(self.clusters.items(), 7000):
            text = "".join(f"NodeName={node} NodeAddr={self.addresses[node]} CPUs=2\n" for node in nodes)
            text += CONFIGURATION + ACCOUNTED * several
            self._write(f"{cluster}.cluster", text.format(cluster=cluster, port=port, head=HEAD, folder=self.folder))

    def _boot(self, host, script, sign):
        """The file `sign` shows that its namespaces exist, before which a command would run in this machine's."""
        with open(self.folder / "log", "a") as log:
            command = [*UNSHARE, "bash", "-c", script]
            self.hosts[host] = subprocess.Popen(command, cwd=self.folder, env={"PATH": PATH}, stdout=log, stderr=log)
        self._wait((self.folder / sign).exists)

    def _wait(self, condition):
        deadline = time.monotonic() + 90
        while not condition():
            alive = all(host.poll() is None for host in self.hosts.values())
            assert alive and time.monotonic() < deadline, (self.folder / "log").read_text()
            time.sleep(0.2)

    def _start(self):
        self._boot("head", ON_HEAD.format(head=HEAD), "munge.socket")
        on_head = ["nsenter", f"--target={self.hosts['head'].pid}", "--net", "--uts"]
        first = self.folder / f"{next(iter(self.clusters))}.cluster"
        for name in CLIENTS:
            command = shlex.join(["env", f"SLURM_CONF={first}", *on_head, shutil.which(name, path=PATH)])
            self._write(f"bin/{name}", f'#!/bin/sh\nexec {command} "$@"\n', 0o755)
        for cluster, nodes in self.clusters.items():
            for node in nodes:
                address = self.addresses[node]
                self._boot(node, ON_NODE.format(node=node, address=address, head=HEAD, cluster=cluster), f"{node}.up")
                cable = f"""ip link add name to-{node} type veth peer name eth0 netns {self.hosts[node].pid}
                            ip address add {HEAD} peer {address} dev to-{node}; ip link set to-{node} up"""
                subprocess.run([*on_head, "sh", "-ec", cable], env={"PATH": PATH}, check=True)
        everywhere = ["--clusters=all"] * (len(self.clusters) > 1)
        states = ["sinfo", "-hN", "-o%T", *everywhere]
        self._wait(lambda: self(*states, check=False).split().count("idle") == len(self.addresses))

    def __call__(self, program, *arguments, check=True):
        command = [self.bin / program, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=check).stdout.strip()

    def cut_power(self, host):
        self.hosts[host].kill()
        self.hosts[host].wait()

    def __exit__(self, *_):
        for host in self.hosts:
            self.cut_power(host)
        shutil.rmtree(self.folder, ignore_errors=True)
