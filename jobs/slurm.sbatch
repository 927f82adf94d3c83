#!/bin/bash
# Run a probestore command on every GPU of a Slurm allocation. A requeued job resumes.
#
#     sbatch jobs/slurm.sbatch harvest prompts.jsonl --model meta-llama/Llama-3.1-8B-Instruct --out /shared/acts.zarr
#     sbatch --nodes 4 jobs/slurm.sbatch run cot-mcq arc.jsonl --model ... --out /shared/arc
#
# Submit it from the environment that has probestore. Nodes must share your home directory, which holds Ray's token.
#
#SBATCH --job-name=probestore
#SBATCH --nodes=1
#SBATCH --gpus-per-node=a40:8
#SBATCH --cpus-per-task=32
#SBATCH --mem=0
#SBATCH --time=12:00:00
#SBATCH --requeue
set -euo pipefail

# Set this in the environment to spread each copy of the model over several GPUs.
gpus_per_worker=${GPUS_PER_WORKER:-1}

if ((SLURM_JOB_NUM_NODES == 1)); then
    exec probestore "$@" --gpus-per-worker "$gpus_per_worker"
fi

head=$SLURMD_NODENAME
port=$((20000 + SLURM_JOB_ID % 10000))
address=$head:$port
start=(ray start --block --num-cpus "$SLURM_CPUS_PER_TASK" --num-gpus "$SLURM_GPUS_ON_NODE")
step=(srun --overlap --ntasks-per-node 1 --cpus-per-task "$SLURM_CPUS_PER_TASK")

export RAY_AUTH_MODE=token
ray get-auth-token --generate > /dev/null

# Slurm ends these steps when the script ends.
"${step[@]}" --nodes 1 --nodelist "$head" \
    "${start[@]}" --head --port "$port" --include-dashboard false --disable-usage-stats &
head_step=$!
until ray health-check --address "$address" 2> /dev/null; do
    kill -0 "$head_step"  # fails, which ends the script, if the head has exited
    sleep 2
done
"${step[@]}" --no-kill --nodes $((SLURM_JOB_NUM_NODES - 1)) --exclude "$head" "${start[@]}" --address "$address" &

# Work starts on the first node, and the other workers start as their nodes join.
probestore "$@" --address "$address" --gpus-per-worker "$gpus_per_worker" \
    --workers $((SLURM_JOB_NUM_NODES * (SLURM_GPUS_ON_NODE / gpus_per_worker)))
