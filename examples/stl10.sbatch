#!/bin/bash
# IP-IRM on STL-10 under Slurm, as docs/running.md describes. Submit it from the repository's root, with the Python
# environment active. Flags before the file's name go to Slurm, and those after it go to simclr_ipirm.py.
#
# First download the data, to folders that every node can see. The cache will take 6.2 GB, and each rank needs 2.9 GB of
# memory for the images.
#
#   export IPIRM_DATA=/scratch/$USER/data IPIRM_CACHE=/scratch/$USER/cache
#   python -c "import common, simclr_ipirm as s; common.load_data(s.parse_args(['--dataset', 'stl10', '--device', 'cpu']))"
#
# The job asks for one GPU, for four hours at a time. Shortly before that limit it puts itself back in the queue, which
# leaves a harmless "got signal: 15" in its log. One that fails, or has saved no epoch since it started, is not requeued.
#
#   sbatch examples/stl10.sbatch
#   sbatch --time=8:00:00 examples/stl10.sbatch --partition none --out runs/stl10-baseline
#   RANKS_PER_NODE=2 sbatch --gres=none --cpus-per-task=2 --mem=4G examples/stl10.sbatch --dataset cdigits --out runs/demo
#
#SBATCH --job-name=stl10
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append

# Every start of the job resumes from the same folder.
out=runs/stl10
previous=
for word in "$@"; do
    [[ $previous == --out ]] && out=$word
    [[ $word == --out=* ]] && out=${word#--out=}
    previous=$word
done

checkpoint_time() { stat -c %y "$out/checkpoint.pt" 2>/dev/null; }
at_start=$(checkpoint_time)
time_is_up=false
trap 'time_is_up=true' USR1  # --signal above sends this shortly before the time limit

# srun starts one torchrun on each node, and that starts one rank for each GPU.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
port=$((20000 + SLURM_JOB_ID % 10000))  # so that two jobs can share a node
echo "Job $SLURM_JOB_ID starts on $SLURM_JOB_NODELIST, after ${SLURM_RESTART_COUNT:-0} requeue(s)."
# shellcheck disable=SC2016  # the single quotes leave $SLURM_NODEID for each node to fill in
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 \
    bash -c 'exec torchrun --node_rank="$SLURM_NODEID" "$@"' torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc_per_node="${RANKS_PER_NODE:-gpu}" \
    --master_addr="$first_node" --master_port="$port" \
    simclr_ipirm.py --dataset stl10 "$@" --out "$out" --resume &
training=$!

wait "$training"  # bash notices the signal at once only while it is in `wait`
status=$?
$time_is_up || exit "$status"  # the run has finished or failed, and neither is requeued

if [[ $(checkpoint_time) == "$at_start" ]]; then
    echo "The time is nearly up and no epoch was saved, so the job is not requeued. It has hung, or needs more --time."
else
    echo "The time is nearly up, so the job is requeued."
    scontrol requeue "$SLURM_JOB_ID"
fi
wait "$training"
