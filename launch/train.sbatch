#!/bin/bash
# One job for all the stages, which requeues itself until the last is finished:
#
#   sbatch [--nodes=4 --partition=P …] launch/train.sbatch +stage=hd4 run.dir=DIR [KEY=VALUE …]
#
# Submit it from the Python environment that has hdtrain. `hdtrain submit` also checks the config first, and gives
# each stage its own nodes.

#SBATCH --job-name=hdtrain
#SBATCH --nodes=1
#SBATCH --gres=gpu:8
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

set -e
attempts_folder=$PWD record=$PWD/slurm-$SLURM_JOB_ID.attempts.tsv retries=3 run_tag=''
for argument; do
    [[ ! $argument =~ ^cluster\.retries=([0-9]+)$ ]] || retries=${BASH_REMATCH[1]}
done
job=$(python -P -c 'from importlib.resources import files; print(files("hdtrain.cluster") / "job.sh")')
# shellcheck source=hdtrain/cluster/job.sh
source "$job"
run_ranks python -P -m hdtrain.cli.rank "$@"
