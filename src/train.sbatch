#!/bin/bash
# One run on Slurm, requeued until it ends. With the environment active, and from the project's folder:
#   sbatch --nodes 2 --gres gpu:4 src/train.sbatch run_dir=outputs/big model=transformer
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

run_dir=
for word in "$@"; do
    case $word in
        hydra.run.dir=.) ;;  # which only turns Hydra's own folder off
        run_dir=* | hydra.run.dir=* | resume=*) run_dir=${word#*=} ;;
    esac
done
case $run_dir in
    "" | . | null | *\${* | [\'\"]*)
        echo "Give run_dir=FOLDER, without \${...} or Hydra's quotes, so that a requeued job finds its run." >&2
        exit 2
        ;;
esac
run_dir=${run_dir/#\~/$HOME}
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
before=$(cat "$run_dir/run.json" 2>/dev/null)

# Without these, torchrun dies of SIGUSR1 and SIGUSR2, and kills a save after 30 seconds.
# Its --shutdown-timeout is given as a variable, since torch 2.11 lacks the flag.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-280}
srun ${SLURM_CPUS_PER_TASK:+--cpus-per-task "$SLURM_CPUS_PER_TASK"} torchrun \
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2 \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${PROCESSES_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}" \
    --max-restarts "${MAX_RESTARTS:-0}" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$head:${PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
    src/train.py "$@"
code=$?

# torchrun turns every exit code into 1, so the run's record says what has happened, if this job has written it.
after=$(cat "$run_dir/run.json" 2>/dev/null)
[ "$after" != "$before" ] || exit "$code"
field() { sed -n "s/^  \"$1\": \"\([^\"]*\).*/\1/p" <<<"$after"; }
case "$(field status) $(field reason)" in
    "interrupted SIGTERM" | "interrupted SIGINT") exit 1 ;;  # cancelled; or pre-empted, which Slurm requeues itself
    interrupted*) scontrol requeue "$SLURM_JOB_ID" ;;
    completed* | stopped* | paused*) exit 0 ;;
    diverged*) exit 3 ;;
    *) exit 1 ;;
esac
