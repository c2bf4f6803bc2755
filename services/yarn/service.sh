# HDFS, a ResourceManager and two NodeManagers on loopback, with the queues default and training.
DAEMONS=(nodemanager1 nodemanager2 resourcemanager)
source "$SERVICES/hadoop.sh"

start() {
    start_service hdfs >hdfs-exports
    unset HADOOP_USER_NAME HADOOP_PROXY_USER
    fetch_jars "$SERVICES/yarn/pom.xml"
    keep_ports "${YARN_PORTS[@]}"
    make_hadoop_folders
    cp ../hdfs/conf/*-site.xml conf/
    configure_yarn 8192
    start_daemon resourcemanager "${HADOOP_JAVA[@]}" $RESOURCEMANAGER
    start_nodemanager nodemanager1
    start_nodemanager nodemanager2
    await_nodemanagers 2
}

exports() {
    grep -v HADOOP_CONF_DIR hdfs-exports
    printf 'export HADOOP_CONF_DIR=%q\n' "$PWD/conf"
    printf 'export %s\n' "TFOS_YARN=http://127.0.0.1:$RM_WEB_PORT" SPARK_LOCAL_IP=127.0.0.1
}
