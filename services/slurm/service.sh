# Debian's slurmctld and three slurmd, on loopback. It takes root.
DAEMONS=(slurmd1 slurmd2 slurmd3 slurmctld munged)

# Slurm listens on the address of the host's name.
AS_LOCALHOST=(unshare --uts sh -c 'hostname localhost && exec "$@"' sh)

start() {
    ((EUID == 0)) || die "slurmd runs jobs as their users, so it needs root."
    install_from_debian /usr/sbin/slurmctld slurmctld
    install_from_debian /usr/sbin/slurmd slurmd
    install_from_debian sbatch slurm-client
    keep_ports SLURMCTLD_PORT SLURMD{1,2,3}_PORT
    mkdir -p state spool
    [[ -s munge.key ]] || (umask 077 && head -c 128 /dev/urandom >munge.key)
    settings >slurm.conf
    eval "$(exports)"
    start_daemon munged /usr/sbin/munged --foreground --force --key-file="$PWD/munge.key" \
        --socket="$PWD/munge.socket" --pid-file="$PWD/munge.pid" --seed-file="$PWD/munge.seed"
    (DAEMONS=(munged) && wait_until 30 munge --socket="$PWD/munge.socket" --no-input)
    start_daemon slurmctld "${AS_LOCALHOST[@]}" /usr/sbin/slurmctld -D -c
    local n
    for n in 1 2 3; do
        start_daemon "slurmd$n" "${AS_LOCALHOST[@]}" /usr/sbin/slurmd -D -N "tfos$n"
    done
    wait_until 60 all_hosts_serve
}

exports() {
    printf 'export SLURM_CONF=%q\n' "$PWD/slurm.conf"
}

all_hosts_serve() {
    (($(sinfo -h -N -o %T | grep -cxE 'idle|mixed|allocated') == 3))
}

settings() {
    cat <<END
ClusterName=tfos
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$SLURMCTLD_PORT
SlurmUser=root
AuthType=auth/munge
# A requeued job waits for its credential to expire.
AuthInfo="socket=$PWD/munge.socket,cred_expire=10"
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation="$PWD/state"
SlurmdSpoolDir="$PWD/spool/%n"
SlurmctldPidFile="$PWD/slurmctld.pid"
SlurmdPidFile="$PWD/%n.pid"
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MpiParams=ports=19000-19099
MailProg=/bin/true
ReturnToService=2
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1000
SchedulerParameters=batch_sched_delay=0,sched_interval=1
# The hosts are one machine, so their sizes are not measured.
SlurmdParameters=config_overrides
NodeName=DEFAULT CPUs=2 RealMemory=4000
NodeName=tfos1 NodeHostname=tfos1 NodeAddr=127.0.0.1 Port=$SLURMD1_PORT
NodeName=tfos2 NodeHostname=tfos2 NodeAddr=127.0.0.1 Port=$SLURMD2_PORT
NodeName=tfos3 NodeHostname=tfos3 NodeAddr=127.0.0.1 Port=$SLURMD3_PORT
PartitionName=all Nodes=ALL Default=YES
END
}
