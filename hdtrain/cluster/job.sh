# shellcheck shell=bash
# The part that every job shares: it starts the ranks, and finishes, requeues or fails the job.
#
# srun starts each rank itself. torchrun in between would die of USR1, and cut a save short 30 s after TERM.
#
#   Event                  Signal                    The job
#   time limit is near     USR1 to this script       saves and requeues
#   preemption             TERM to the ranks         saves and requeues
#   scancel                TERM to all, then KILL    saves if there is time, and ends
#   scancel -b -s TERM     TERM to this script       saves and ends

# Each attempt has a folder of its own, so it never meets the stop file of the last.
attempt=$(mktemp --directory "${attempts_folder:-$PWD}/.job-${SLURM_JOB_ID:?run this with sbatch}-XXXXXX") || exit
export HDTRAIN_STOP_FILE=$attempt/stop HDTRAIN_DONE_FILE=$attempt/done
terminated=false
trap 'trap "" TERM USR1; rm -rf "$attempt"' EXIT
trap 'touch "$HDTRAIN_STOP_FILE"' USR1
trap 'terminated=true; touch "$HDTRAIN_STOP_FILE"' TERM

say() {
    printf '%(%F %T)T Job %s %s\n' -1 "$SLURM_JOB_ID" "$1" >&2
}

# A busy controller must not end a run.
patiently() {
    local pause
    for pause in 2 5 10 20; do
        "$@" && return
        sleep "$pause"
    done
    "$@"
}

# job_field NAME, as squeue --Format has it.
# shellcheck disable=SC2317 # `patiently` calls it
job_field() {
    local value
    unset "${!SQUEUE_@}"
    value=$(squeue --noheader --jobs="$SLURM_JOB_ID" --Format="$1:40") && echo "${value// /}"
}

# scontrol would also revive a job that its owner has just cancelled.
# shellcheck disable=SC2317 # `patiently` calls it
requeue() {
    local state
    state=$(job_field State) && { [[ $state != RUNNING ]] || scontrol requeue "$SLURM_JOB_ID"; }
}

# run_ranks [SRUN_OPTION…] COMMAND…, which never returns.
run_ranks() {
    set +eu
    local nodes status srun state
    nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
    [[ $(patiently scontrol show node "${nodes%%$'\n'*}") =~ NodeAddr=([^[:space:]]+) ]] || exit 1
    # The port is below those that the kernel hands out, and differs between jobs that share a node.
    export MASTER_ADDR=${HDTRAIN_MASTER_ADDR:-${BASH_REMATCH[1]}}
    export MASTER_PORT=${HDTRAIN_MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}
    say "starts on $SLURM_JOB_NODELIST, attempt $((SLURM_RESTART_COUNT + 1))."

    # In the background, as bash runs no trap while a command is in the foreground.
    srun --export=ALL --kill-on-bad-exit=1 --wait=0 --label \
        ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} "$@" &
    srun=$!
    while kill -0 "$srun" 2>/dev/null; do
        wait "$srun" # a trap cuts it short
    done
    wait "$srun"
    status=$?

    # Ranks that were stopped exit 0 too. Only this file may let the next stage start.
    if [[ -e $HDTRAIN_DONE_FILE ]]; then
        say "has finished its stage."
        exit 0
    fi
    state=$(patiently job_field State)
    if [[ $state != RUNNING ]]; then
        say "ends, as its state is ${state:-unknown}."
    elif [[ $(patiently job_field PreemptTime) == *[0-9]* ]]; then
        # Whatever the status: ranks that have nothing to save yet simply die of TERM.
        say "was preempted, and requeues."
        patiently requeue
    elif ((status != 0)); then
        say "failed with status $status. Put the cause right, and submit the same command again."
        exit "$status"
    elif $terminated; then
        say "has saved and ends. The same command submits the rest."
    else
        say "has saved, and requeues."
        patiently requeue
    fi
    exit 75 # EX_TEMPFAIL
}
