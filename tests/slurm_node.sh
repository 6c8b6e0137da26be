#!/bin/bash
# Runs the sbatch example on a one-node SLURM, with the installation and the home folder read-only.
# Start it as root, in new network, UTS, mount and PID namespaces: slurm_node.sh CHECKOUT FOLDER
set -euo pipefail
checkout=$1 here=$2
cd "$here"
ip link set lo up
ip address add 127.0.0.2/8 dev lo
hostname localhost

mkdir home state spool
for folder in "$checkout" "$here/home"; do
  mount --bind "$folder" "$folder"
  mount -o remount,bind,ro "$folder"
done
export HOME=$here/home SLURM_CONF=$here/slurm.conf
unset PREFECT_HOME

cat > slurm.conf <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$here/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
StateSaveLocation=$here/state
SlurmdSpoolDir=$here/spool
SlurmctldPidFile=$here/slurmctld.pid
SlurmdPidFile=$here/slurmd.pid
SlurmctldLogFile=$here/slurmctld.log
SlurmdLogFile=$here/slurmd.log
JobCompType=jobcomp/filetxt
JobCompLoc=$here/jobs.log
NodeName=localhost NodeAddr=127.0.0.1 CPUs=3 RealMemory=8000
PartitionName=debug Nodes=ALL Default=YES State=UP
END
mungekey -c -k munge.key
munged --force --key-file="$here/munge.key" --socket="$here/munge.socket" \
  --pid-file="$here/munge.pid" --log-file="$here/munge.log" --seed-file="$here/munge.seed"
slurmctld
slurmd
sed 's/^seeds = .*/seeds = 3/' "$checkout/deploy/slurm/sweep.toml" > sweep.toml
sbatch --wait --output=flow.log "$checkout/deploy/slurm/sweep.sbatch" sweep.toml s.zarr
