# OpenSSH's sshd on three loopback addresses, which stand for three hosts. It admits one key.
DAEMONS=(sshd)

start() {
    install_from_debian /usr/sbin/sshd openssh-server
    install_from_debian ssh openssh-client
    keep_ports SSH_PORT
    local key
    for key in host_key user_key; do
        [[ -f $key ]] || ssh-keygen -q -t ed25519 -N '' -C tfos -f "$key"
    done
    echo "tfos-hosts $(cut -d' ' -f1,2 host_key.pub)" >known_hosts
    mkdir -p home
    server_settings >sshd_config
    client_settings >ssh_config
    if ((EUID == 0)); then mkdir -p /run/sshd; fi
    start_daemon sshd /usr/sbin/sshd -D -e -f "$PWD/sshd_config"
    wait_until 30 ssh -F ssh_config -o BatchMode=yes 127.0.0.2 true
}

exports() {
    printf 'export TFOS_SSH_CONFIG=%q\n' "$PWD/ssh_config"
}

server_settings() {
    printf "ListenAddress 127.0.0.%s:$SSH_PORT\n" 1 2 3
    cat <<END
HostKey "$PWD/host_key"
AuthorizedKeysFile "$PWD/user_key.pub"
AuthenticationMethods publickey
StrictModes no
PidFile none
SetEnv "HOME=$PWD/home" AWS_EC2_METADATA_DISABLED=true
END
}

client_settings() {
    cat <<END
Port $SSH_PORT
IdentityFile "$PWD/user_key"
IdentitiesOnly yes
HostKeyAlias tfos-hosts
UserKnownHostsFile "$PWD/known_hosts"
END
}
