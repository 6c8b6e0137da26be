#!/bin/bash
#SBATCH --job-name=mmd-scale-flow
#SBATCH --cpus-per-task=1
#SBATCH --mem=2G
#SBATCH --time=12:00:00
#SBATCH --requeue

# sbatch sweep.sbatch CONFIG STORE
# This job runs the flow, which submits the workers' jobs. If it is stopped, submit it again.
# With more than one node, first export a PREFECT_API_URL that every node can reach.
set -euo pipefail

# Writable places for caches, as the installation and the home folder may not be.
cache="${SCRATCH:-$PWD}/.mmd-scale"
export NUMBA_CACHE_DIR="$cache/numba" PREFECT_HOME="$cache/prefect"

exec mmd-scale sweep "$1" --out "$2"
