# One NameNode and one DataNode on loopback, as separate daemons so that a test can stop one.
DAEMONS=(datanode namenode)
source "$SERVICES/hadoop.sh"

start() {
    # Whoever starts the daemons is the superuser, whatever name the shell gives its clients.
    unset HADOOP_USER_NAME HADOOP_PROXY_USER
    fetch_jars "$SERVICES/hdfs/pom.xml"
    keep_ports NAMENODE_PORT DATANODE_PORT DATANODE_IPC_PORT
    [[ -f formatted ]] || create
    start_daemon namenode "${HADOOP_JAVA[@]}" $NAMENODE
    start_daemon datanode "${HADOOP_JAVA[@]}" $DATANODE
    HADOOP_CONF_DIR=$PWD/conf wait_until 180 python "$SERVICES/hdfs/ready.py" "$(address)"
}

exports() {
    printf 'export HADOOP_CONF_DIR=%q\nexport TFOS_HDFS=%q\n' "$PWD/conf" "$(address)"
}

address() {
    echo "hdfs://127.0.0.1:$NAMENODE_PORT"
}

create() {
    make_hadoop_folders
    configure
    "${HADOOP_JAVA[@]}" $NAMENODE -format -force -nonInteractive \
        >"$STATE/namenode.log" 2>&1 || die "Formatting HDFS failed; see $STATE/namenode.log."
    touch formatted
}

configure() {
    site_xml "fs.defaultFS=$(address)" >conf/core-site.xml
    hdfs_site dfs.namenode.name.dir=name dfs.namenode.http-address=127.0.0.1:0 >conf/hdfs-site.xml
}
