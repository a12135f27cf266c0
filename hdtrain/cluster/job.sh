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
#   a rank fails or hangs  none                      requeues, up to $retries times without a newer checkpoint
#
# It needs no Python, which may be in a container. The ranks leave it notes in $attempt (hdtrain/attempt.py).

: "${SLURM_JOB_ID:?run this with sbatch}" "${attempts_folder:=$PWD}" "${retries:=3}" "${run_tag:=}"
: "${record:=$attempts_folder/slurm-$SLURM_JOB_ID.attempts.tsv}"
unset "${!SQUEUE_@}" "${!SINFO_@}"

# Each attempt has a folder of its own, so it never meets the stop file of the last.
attempt=$(mktemp --directory "$attempts_folder/.job-$SLURM_JOB_ID-XXXXXX") || exit
echo "$((${SLURM_RESTART_COUNT:-0} + 1)) $SLURM_JOB_NODELIST" >"$attempt/job"
export HDTRAIN_ATTEMPT=$attempt HDTRAIN_STOP_FILE=$attempt/stop HDTRAIN_DONE_FILE=$attempt/done
trap 'trap "" TERM USR1; rm -rf "$attempt"' EXIT
trap 'touch "$HDTRAIN_STOP_FILE"' USR1
trap 'touch "$HDTRAIN_STOP_FILE"; dead_nodes "$SLURM_JOB_NODELIST" >>"$attempt/terminated"' TERM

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

# job_field NAME [JOB], as squeue --Format has it. Nothing if it is not set.
job_field() {
    local value
    value=$(squeue --noheader --jobs="${2:-$SLURM_JOB_ID}" --Format="$1:4000") || return
    value=${value// /}
    [[ $value == "(null)" || $value == N/A ]] || echo "$value"
}

dead_nodes() {
    sinfo --noheader --Node --nodes="$1" --format='%N %t' | awk '$2 ~ /^down|\*$/ && !seen[$1]++ { print $1 }'
}

# write_record FOLDER OUTCOME [RANKS HOSTS CAUSE], of the attempt whose notes are in FOLDER.
write_record() {
    local number nodes saved=''
    read -r number nodes <"$1/job"
    [[ ! -e $1/saved ]] || read -r saved <"$1/saved"
    {
        [[ -s $record ]] || printf '# version 1\ntime\tjob\tattempt\tnodes\tsaved\toutcome\tranks\thosts\tcause\n'
        printf '%(%FT%T)T' -1
        printf '\t%s' "$SLURM_JOB_ID" "$number" "$nodes" "${saved:--}" "$2" "${3:--}" "${4:--}" "${5:--}"
        echo
    } >>"$record"
    touch "$1/recorded"
}

# This job's failures since it last saved a new checkpoint, and the outcome of its last attempt.
# Too little memory is a mistake unless the job has saved: what has fitted before may fit in a fresh process.
failures_and_outcome() {
    [[ -e $record ]] || { echo 0 && return; }
    awk -F '\t' -v job="$SLURM_JOB_ID" '
        $2 != job { next }
        $5 != "-" && !seen[$5]++ { count = 0; saves++ }
        $6 ~ /^(memory|error|signal|hang|node)$/ { count++ }
        { outcome = ($6 == "memory" && !saves) ? "mistake" : $6 }
        END { print count + 0, outcome }' "$record"
}

# The hosts that have failed twice in this run. A fault is not theirs if it has moved on to another host with no
# progress in between, or has met one rank on three hosts.
bad_hosts() {
    [[ -e $record ]] || return 0
    awk -F '\t' '
        function note(fault, most) {
            faults[count, ++kinds[count]] = fault
            if (!on[fault, $8]++ && ++spread[fault] > most) moves[fault] = 1
        }
        $5 != "-" && !seen[$2, $5]++ { streak++ }
        $6 ~ /^(error|signal|hang|node)$/ && $8 != "-" && $8 !~ /,/ {
            hosts[++count] = $8
            if ($6 == "node") next
            note(streak " rank " $6 $7, 1); note(streak " cause " $9, 1); note($6 $7, 2)
        }
        END {
            for (at = 1; at <= count; at++) {
                moved = 0
                for (kind = 1; kind <= kinds[at]; kind++) if (faults[at, kind] in moves) moved = 1
                if (!moved && ++strikes[hosts[at]] == 2) print hosts[at]
            }
        }' "$record"
}

# could_start JOB EXCLUDED: whether Slurm would take a job of that shape without those hosts.
could_start() {
    local pair value options=()
    for pair in Partition:partition NumNodes:nodes NumTasks:ntasks cpus-per-task:cpus-per-task MinMemory:mem \
        Feature:constraint tres-per-node:gres ReqNodes:nodelist Reservation:reservation Account:account QOS:qos; do
        value=$(job_field "${pair%:*}" "$1") || return
        [[ ${pair#*:} != gres ]] || value=${value//gres[:\/]/}
        [[ -z $value || $value == 0 ]] || options+=("--${pair#*:}=$value")
    done
    sbatch --test-only "${options[@]}" --time=1 --exclude="$2" --wrap=true &>/dev/null
}

# exclusions JOB: its own excluded hosts, and the bad ones that it can do without. Nothing if that adds none.
exclusions() {
    local host excluded before
    [[ $(bad_hosts) ]] && before=$(squeue --noheader --jobs="$1" --format=%x) || return 0
    excluded=$before
    for host in $(bad_hosts); do
        if [[ $excluded ]] && scontrol show hostnames "$excluded" | grep -qxF "$host"; then
            continue
        elif could_start "$1" "${excluded:+$excluded,}$host"; then
            excluded=${excluded:+$excluded,}$host
        else
            say "keeps $host for job $1: it has failed twice, but that job could not start without it."
        fi
    done
    [[ $excluded == "$before" ]] || echo "$excluded"
}

# exclude JOB HOSTS. Slurm allows it only while JOB waits.
exclude() {
    [[ -z $2 ]] || { scontrol update "JobId=$1" "ExcNodeList=$2" && say "leaves $2 out of job $1."; }
}

exclude_from_later_stages() {
    local job name
    [[ $run_tag && $(bad_hosts) ]] || return 0
    squeue --noheader --me --states=PENDING --format='%A %j' | while read -r job name; do
        [[ $name != *"$run_tag" || $job == "$SLURM_JOB_ID" ]] || exclude "$job" "$(exclusions "$job")"
    done
}

# scontrol would also revive a job that its owner has just cancelled.
# shellcheck disable=SC2317 # `patiently` calls it
requeue_if_running() {
    local state
    state=$(job_field State) && { [[ $state != RUNNING ]] || scontrol requeue "$SLURM_JOB_ID"; }
}

# Never returns.
requeue() {
    local excluded
    trap '' TERM USR1 # Slurm answers with TERM, and the job cannot start again before this script ends
    exclude_from_later_stages
    excluded=$(exclusions "$SLURM_JOB_ID")
    patiently requeue_if_running && exclude "$SLURM_JOB_ID" "$excluded"
    exit 75 # EX_TEMPFAIL
}

# ranks_without FOLDER NOTE. Nothing if no rank has left that note.
ranks_without() {
    local rank notes=("$1/$2".*)
    [[ -e ${notes[0]} ]] || return 0
    for rank in "$1"/rank.*; do
        [[ -e $1/$2.${rank##*.} ]] || echo "${rank##*.}"
    done | sort -n | paste -sd,
}

# hosts_of FOLDER RANKS
hosts_of() {
    local rank
    for rank in ${2//,/ }; do
        cat "$1/rank.$rank" 2>/dev/null
    done | sort -u | paste -sd,
}

# ranks_on FOLDER HOSTS
ranks_on() {
    (cd "$1" && grep -lxF "${2//,/$'\n'}" rank.* 2>/dev/null) | cut -d. -f2 | sort -n | paste -sd,
}

# record_failure FOLDER KIND CAUSE, which hold unless Slurm or the notes in FOLDER know better.
record_failure() {
    local kind=$2 ranks='' hosts cause=$3 number nodes silent who=''
    read -r number nodes <"$1/job"
    hosts=$({ dead_nodes "$nodes"; cat "$1/terminated"; } 2>/dev/null | sort -u | paste -sd,)
    silent=$(ranks_without "$1" answered)
    # A rank that has lost its connection to a silent one is only a witness. NCCL's watchdog aborts it.
    [[ $silent ]] && grep -qsiE '^error.*(nccl|gloo|connection)|^signal.*signal 6 ' "$1/failure" && rm "$1/failure"
    if [[ $hosts ]]; then
        kind=node ranks=$(ranks_on "$1" "$hosts") cause="Slurm has lost the node."
    elif [[ -s $1/failure ]]; then
        IFS=$'\t' read -r kind ranks cause <"$1/failure"
        ranks=${ranks#-}
        [[ $kind != hang || $ranks ]] || ranks=$(ranks_without "$1" arrived)
    elif [[ $silent ]]; then
        kind=node ranks=$silent
        cause="It fell silent: its node has died, is frozen or is cut off, or its whole task was killed."
    elif [[ $kind == node ]]; then
        hosts=$(scontrol show hostnames "$nodes" | head -1) # this script ran there
        ranks=$(ranks_on "$1" "$hosts")
    fi
    hosts=${hosts:-$(hosts_of "$1" "$ranks")}
    write_record "$1" "$kind" "$ranks" "$hosts" "$cause"
    [[ $kind == mistake || -z $hosts ]] || who=" in rank ${ranks:-?} on $hosts"
    say "failed$who, in attempt $number ($kind): $cause"
}

# Ends the job unless the failure that was just recorded deserves another attempt.
give_up_or_retry() {
    local failures outcome
    read -r failures outcome < <(failures_and_outcome)
    if [[ $outcome == mistake ]]; then
        say "failed with status $1, and would again. Put the cause right, and submit the same command again."
    elif ((failures > retries)); then
        say "failed with status $1, and has used up cluster.retries=$retries. The same command submits the rest."
    else
        say "tries again: retry $failures of $retries without a newer checkpoint."
        return
    fi
    exit "$1"
}

# Slurm itself requeues a job that loses a node, and may give this script no time to record that.
settle_earlier_attempts() {
    local folder outcome excluded
    for folder in "$attempts_folder/.job-$SLURM_JOB_ID"-*; do
        [[ $folder != "$attempt" ]] || continue
        if [[ -e $folder/recorded || ! -s $folder/job ]]; then
            :
        elif [[ -e $folder/terminated && ! -s $folder/terminated ]]; then
            write_record "$folder" ended
        else
            record_failure "$folder" node "The node of the batch script has died."
        fi
        rm -rf "$folder"
    done
    read -r _ outcome < <(failures_and_outcome)
    [[ $outcome != node ]] || give_up_or_retry 1
    exclude_from_later_stages
    [[ $outcome != moved ]] && excluded=$(exclusions "$SLURM_JOB_ID") && [[ $excluded ]] || return 0
    if scontrol show hostnames "$SLURM_JOB_NODELIST" | grep -qxF "$(scontrol show hostnames "$excluded")"; then
        say "has been given a host that has failed twice, and requeues."
        write_record "$attempt" moved
        requeue
    fi
}

# Ranks that hang just before the time limit must not let the job end as TIMEOUT, which cancels the later stages.
mind_the_time_limit() {
    [[ $(job_field TimeLeft) =~ ^0:([0-9]+)$ ]] || return 0
    ((10#${BASH_REMATCH[1]} > 40)) || touch "$attempt/overdue" # the ranks then name the one that stands still
    ((10#${BASH_REMATCH[1]} <= 15)) || return 0
    record_failure "$attempt" hang "The ranks had not stopped at the time limit. Is cluster.stop_seconds too short?"
    give_up_or_retry 1
    requeue
}

# run_ranks [SRUN_OPTION…] COMMAND…, which never returns.
run_ranks() {
    set +eu
    local nodes status srun state ticks
    settle_earlier_attempts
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
        sleep 0.5 &
        wait $! 2>/dev/null
        if ((++ticks % 10 == 0)) && [[ -e $HDTRAIN_STOP_FILE && ! -e $attempt/terminated ]]; then
            [[ -e $HDTRAIN_DONE_FILE ]] || mind_the_time_limit
        fi
    done
    wait "$srun"
    status=$?

    # Ranks that were stopped exit 0 too. Only this file may let the next stage start.
    if [[ -e $HDTRAIN_DONE_FILE ]]; then
        write_record "$attempt" finished
        say "has finished its stage."
        exit 0
    fi
    state=$(patiently job_field State)
    if [[ $state != RUNNING ]]; then
        if [[ -s $attempt/terminated || $(dead_nodes "$SLURM_JOB_NODELIST") ]]; then
            record_failure "$attempt" node "Slurm has lost a node."
        else
            write_record "$attempt" ended
        fi
        say "ends, as its state is ${state:-unknown}."
    elif [[ $(patiently job_field PreemptTime) == *[0-9]* ]]; then
        # Whatever the status: ranks that have nothing to save yet simply die of TERM.
        write_record "$attempt" preempted
        say "was preempted, and requeues."
        requeue
    elif ((status != 0)); then
        record_failure "$attempt" error "No rank has said why. See srun's lines above."
        [[ ! -e $attempt/terminated ]] || exit "$status"
        give_up_or_retry "$status"
        requeue
    elif [[ -e $attempt/terminated ]]; then
        write_record "$attempt" ended
        say "has saved and ends. The same command submits the rest."
    else
        write_record "$attempt" stopped
        say "has saved, and requeues."
        requeue
    fi
    exit 75
}
