"""examples/stl10.sbatch, with stand-ins for srun, scontrol and torchrun."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

import simclr_ipirm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Slurm's jobs run on Linux")

SRUN = 'while [[ $1 == --* ]]; do shift; done; SLURM_NODEID=1 exec "$@"'
SCONTROL = 'if [[ $1 == show ]]; then printf "node1\\nnode2\\n"; else echo "$@" >requeued; fi'
SAVE = 'touch "my run/checkpoint.pt"'
WARN = "sleep 0.2; kill -USR1 $PPID; sleep 0.2"  # as Slurm does before the time limit


def submit(training, *flags):
    """The job's exit status. `training` is the shell code that stands in for the run."""
    Path("bin").mkdir()
    commands = dict(srun=SRUN, scontrol=SCONTROL, torchrun=f'printf "%s\\n" "$@" >words; {training}')
    for name, code in commands.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{code}\n")
        Path("bin", name).chmod(0o755)
    job = dict(SLURM_JOB_ID="7", SLURM_JOB_NODELIST="node[1-2]", SLURM_JOB_NUM_NODES="2", SLURM_CPUS_PER_TASK="8")
    env = job | {"PATH": f"{Path('bin').resolve()}:{os.environ['PATH']}"}
    return subprocess.run(["bash", ROOT / "examples/stl10.sbatch", *flags], env=env, timeout=60).returncode


@pytest.mark.parametrize(
    "flags, dataset, out",
    [([], "stl10", "runs/stl10"), (["--dataset", "cdigits", "--out=my run"], "cdigits", "my run")],
)
def test_each_node_gets_its_rank_and_the_flags(flags, dataset, out):
    assert submit("true", *flags) == 0
    launcher, script = Path("words").read_text().split("simclr_ipirm.py\n")
    assert (
        launcher.split()
        == "--node_rank=1 --nnodes=2 --nproc_per_node=gpu --master_addr=node1 --master_port=20007".split()
    )
    args = simclr_ipirm.parse_args(script.splitlines())
    assert (args.dataset, str(args.out), args.resume) == (dataset, out, True)


@pytest.mark.parametrize(
    "training, status, requeued",
    [(f"{SAVE}; {WARN}", 0, True), (SAVE, 0, False), (f"{SAVE}; exit 3", 3, False), (f"{WARN}; exit 3", 3, False)],
    ids=["out of time", "finished", "failed", "hung"],
)
def test_only_a_run_that_advances_and_runs_out_of_time_is_requeued(training, status, requeued):
    Path("my run").mkdir()
    Path("my run/checkpoint.pt").touch()
    os.utime("my run/checkpoint.pt", (0, 0))  # from an earlier start
    assert submit(training, "--out", "my run") == status
    assert [path.read_text() for path in Path().glob("requeued")] == ["requeue 7\n"] * requeued
