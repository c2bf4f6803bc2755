# SeaweedFS, a real S3 server, as one daemon on loopback.
DAEMONS=(s3)

SEAWEEDFS=seaweedfs=4.18
BUCKET=tfos
ACCESS_KEY=tfos-dummy-access-key
SECRET_KEY=tfos-dummy-secret-key

start() {
    [[ -x seaweedfs/bin/weed ]] || install_from_conda seaweedfs "$SEAWEEDFS"
    keep_ports {MASTER,VOLUME,FILER,S3}_{PORT,GRPC_PORT}
    mkdir -p data
    identities >identities.json
    # The server would take the caller's AWS keys for an administrator's.
    # After SIGTERM it would wait ten seconds for its own parts to hang up, so `timeout` ends it.
    start_daemon s3 env -u AWS_ACCESS_KEY_ID -u AWS_SECRET_ACCESS_KEY \
        timeout --kill-after=0.5 0 seaweedfs/bin/weed server \
        -dir=data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false \
        -master.port="$MASTER_PORT" -master.port.grpc="$MASTER_GRPC_PORT" -master.peers=none \
        -master.volumeSizeLimitMB=1024 \
        -volume.port="$VOLUME_PORT" -volume.port.grpc="$VOLUME_GRPC_PORT" \
        -volume.max=100 -volume.minFreeSpace=100MiB -volume.preStopSeconds=0 \
        -filer.port="$FILER_PORT" -filer.port.grpc="$FILER_GRPC_PORT" \
        -filer.localSocket=filer.sock \
        -s3 -s3.port="$S3_PORT" -s3.port.grpc="$S3_GRPC_PORT" -s3.port.iceberg=0 \
        -s3.localSocket=s3.sock -s3.config=identities.json -s3.domainName=obs.test
    eval "$(exports)"
    wait_until 120 python "$SERVICES/s3/ready.py" "$BUCKET"
}

exports() {
    local endpoint=http://127.0.0.1:$S3_PORT
    printf 'export %s\n' \
        "AWS_ENDPOINT_URL=$endpoint" "OBS_ENDPOINT=$endpoint" \
        {AWS,OBS}_ACCESS_KEY_ID=$ACCESS_KEY {AWS,OBS}_SECRET_ACCESS_KEY=$SECRET_KEY \
        AWS_SESSION_TOKEN= OBS_SECURITY_TOKEN= AWS_EC2_METADATA_DISABLED=true \
        "TFOS_S3=s3://$BUCKET"
}

identities() {
    cat <<END
{"identities": [{
  "name": "tfos",
  "credentials": [{"accessKey": "$ACCESS_KEY", "secretKey": "$SECRET_KEY"}],
  "actions": ["Admin", "Read", "Write", "List"]
}]}
END
}
