"""Run deploy/slurm.sh under a real Slurm of one node, which listens on the loopback address.

It needs Debian's slurm-wlm and munge, and uses none of their services, keys or folders.
"""

import getpass
import ipaddress
import os
import shutil
import socket
import sys
from pathlib import Path

from try_common import (
    CHECKOUT,
    LOOPBACK,
    Trial,
    check,
    descendants,
    free_port,
    has_saved,
    is_open,
    kill,
    trial,
    wait_until,
)

_CONFIGURATION = """
ClusterName=trial
SlurmctldHost={host}({loopback})
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName={host} NodeAddr={loopback} CPUs=2 RealMemory=8192
PartitionName=trial Nodes=ALL Default=YES
"""


def main() -> None:
    host = socket.gethostname()
    # srun listens on the address of this machine's name, whatever the configuration says.
    if not ipaddress.ip_address(socket.gethostbyname(host)).is_loopback:
        sys.exit(f"{host} is not a loopback address. Name it as one in /etc/hosts.")
    with trial() as here:
        start_slurm(here, host.partition(".")[0])
        for name in "run", "weights", "apply":
            finish(here, submit(here, name), name)
        here.check_totals("run")
        here.check_totals("apply")
        here.check_weights()
        finish(here, submit(here, "run"), "a repeat, which ends before its workers start,")
        finish(here, submit(here, "run", "--weight", "absent"), "bad input", status=2)

        job = submit(here, "slow")
        wait_until(lambda: has_saved(here.data / "checkpoints"), "the slow job saves its state")
        script = descendants("slurm_script")[0]
        kill([script, *script.children(recursive=True)])
        wait_until(lambda: not is_queued(here, job), "it is killed outright")
        check(left := private_folders(here), "its key is left behind")

        job = submit(here, "slow")
        wait_until(lambda: private_folders(here) - left, "it starts again")
        check(not private_folders(here) & left, "the old key is cleared")
        wait_until(lambda: descendants("distcal job"), "it is under way")
        here.call("scancel", job)
        wait_until(lambda: not is_queued(here, job), "it is cancelled")
        check(not private_folders(here), "a cancelled job leaves no key")

        finish(here, submit(here, "slow"), "its third try")
        here.check_resumed("slow")
        check(not list(here.data.glob(".*")), "no hidden file is left")


def start_slurm(here: Trial, host: str) -> None:
    for program in "munged", "slurmctld", "slurmd", "sbatch":
        if not shutil.which(program, path=here.environment["PATH"]):
            sys.exit(f"There is no {program}. Install slurm-wlm and munge.")
    folder, ports = here.folder, (free_port(), free_port())
    (key := folder / "munge.key").touch(0o600)
    key.write_bytes(os.urandom(128))
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    # Without --force, munged wants a folder that every user can enter.
    here.start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
    wait_until((folder / "munge.socket").exists, "munge is up")
    (configuration := folder / "slurm.conf").write_text(
        _CONFIGURATION.format(
            host=host, loopback=LOOPBACK, ports=ports, user=getpass.getuser(), folder=folder
        )
    )
    here.environment |= {"SLURM_CONF": str(configuration), "DISTCAL_INTERFACE": "lo"}
    for daemon, port in zip(("slurmctld", "slurmd"), ports, strict=True):
        here.start(daemon, "-D")
        wait_until(lambda port=port: is_open(port), f"{daemon} is up")  # type: ignore[misc]


def submit(here: Trial, name: str, *flags: str) -> str:
    script = CHECKOUT / "deploy" / "slurm.sh"
    return here.call("sbatch", "--parsable", "--ntasks=2", script, f"{name}.toml", *flags)


def is_queued(here: Trial, job: str) -> bool:
    return job in here.call("squeue", "--noheader", "--format=%A").split()


def finish(here: Trial, job: str, name: str, status: int = 0) -> None:
    wait_until(lambda: not is_queued(here, job), f"{name} ends")
    record = here.call("scontrol", "show", "job", job)
    check(f"ExitCode={status}:0" in record.split(), f"its status is {status}")
    log = (here.data / f"slurm-{job}.out").read_text()
    faults = "error:", "ERROR", "CANCELLED", "Traceback"
    check(not any(word in log for word in faults), "its workers stopped cleanly")


def private_folders(here: Trial) -> set[Path]:
    return set(here.data.glob(".distcal-*"))


if __name__ == "__main__":
    main()
