# One NameNode and one DataNode on loopback, as separate daemons so that a test can stop one.
DAEMONS=(datanode namenode)

# Paths are relative to the state folder, because Hadoop splits them at spaces and commas.
HDFS_JAVA=(
    "${JAVA_HOME:+$JAVA_HOME/bin/}java" -cp 'conf:resources:jars/*'
    -Xms32m -Xmx384m -XX:+UseSerialGC -XX:TieredStopAtLevel=1 -XX:-UsePerfData
    -Djava.net.preferIPv4Stack=true -Djava.io.tmpdir=tmp
    --add-opens=java.base/java.{io,lang,lang.reflect,net,nio,util,util.concurrent}=ALL-UNNAMED
)
HDFS_SERVERS=org.apache.hadoop.hdfs.server

start() {
    # Whoever starts the daemons is the superuser, whatever name the shell gives its clients.
    unset HADOOP_USER_NAME HADOOP_PROXY_USER
    fetch_jars "$SERVICES/hdfs/pom.xml"
    keep_ports NAMENODE_PORT DATANODE_PORT DATANODE_IPC_PORT
    [[ -f formatted ]] || create
    start_daemon namenode "${HDFS_JAVA[@]}" $HDFS_SERVERS.namenode.NameNode
    start_daemon datanode "${HDFS_JAVA[@]}" $HDFS_SERVERS.datanode.DataNode
    HADOOP_CONF_DIR=$PWD/conf wait_until 180 python "$SERVICES/hdfs/ready.py" "$(address)"
}

exports() {
    printf 'export HADOOP_CONF_DIR=%q\nexport TFOS_HDFS=%q\n' "$PWD/conf" "$(address)"
}

address() {
    echo "hdfs://127.0.0.1:$NAMENODE_PORT"
}

create() {
    # The daemons need these folders on the classpath, and the jars hold no web pages.
    mkdir -p conf tmp resources/webapps/{hdfs,datanode,static}
    cp "$SERVICES/hdfs/log4j.properties" resources/
    configure
    "${HDFS_JAVA[@]}" $HDFS_SERVERS.namenode.NameNode -format -force -nonInteractive \
        >"$STATE/namenode.log" 2>&1 || die "Formatting HDFS failed; see $STATE/namenode.log."
    touch formatted
}

configure() {
    site_xml "fs.defaultFS=$(address)" >conf/core-site.xml
    site_xml \
        dfs.replication=1 \
        dfs.permissions.enabled=true \
        dfs.namenode.name.dir=name \
        dfs.namenode.http-address=127.0.0.1:0 \
        dfs.namenode.safemode.extension=0 \
        dfs.namenode.safemode.threshold-pct=1 \
        dfs.namenode.datanode.registration.ip-hostname-check=false \
        dfs.datanode.data.dir=data \
        dfs.datanode.hostname=127.0.0.1 \
        "dfs.datanode.address=127.0.0.1:$DATANODE_PORT" \
        "dfs.datanode.ipc.address=127.0.0.1:$DATANODE_IPC_PORT" \
        dfs.datanode.http.address=127.0.0.1:0 \
        dfs.heartbeat.interval=1s \
        dfs.block.scanner.volume.bytes.per.second=0 \
        >conf/hdfs-site.xml
}

site_xml() {
    local setting
    echo '<configuration>'
    for setting; do
        echo "  <property><name>${setting%%=*}</name><value>${setting#*=}</value></property>"
    done
    echo '</configuration>'
}
