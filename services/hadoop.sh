# What the Hadoop services share: how their JVMs start, and how their settings are written.

# These JVMs spend most of their time on starting.
QUICK_START=(
    -XX:+UseSerialGC -XX:TieredStopAtLevel=1 -XX:MetaspaceSize=256m
    -XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote
)
# Paths are relative to the state folder, because Hadoop splits them at spaces and commas.
HADOOP_JAVA=(
    "${JAVA_HOME:+$JAVA_HOME/bin/}java" -cp 'conf:resources:jars/*'
    -Xms32m -Xmx384m "${QUICK_START[@]}" -XX:-UsePerfData
    -Djava.net.preferIPv4Stack=true -Djava.io.tmpdir=tmp
    --add-opens=java.base/java.{io,lang,lang.reflect,net,nio,util,util.concurrent}=ALL-UNNAMED
)
NAMENODE=org.apache.hadoop.hdfs.server.namenode.NameNode
DATANODE=org.apache.hadoop.hdfs.server.datanode.DataNode
RESOURCEMANAGER=org.apache.hadoop.yarn.server.resourcemanager.ResourceManager
NODEMANAGER=org.apache.hadoop.yarn.server.nodemanager.NodeManager

make_hadoop_folders() {
    # The daemons need these folders on the classpath, and the jars hold no web pages for HDFS.
    mkdir -p conf tmp resources/webapps/{hdfs,datanode,static}
    cp "$SERVICES/hdfs/log4j.properties" resources/
}

site_xml() {
    local setting
    echo '<configuration>'
    for setting; do
        echo "  <property><name>${setting%%=*}</name><value>${setting#*=}</value></property>"
    done
    echo '</configuration>'
}

# hdfs_site SETTING...: those settings, and one DataNode on loopback.
hdfs_site() {
    site_xml "$@" \
        dfs.replication=1 \
        dfs.permissions.enabled=true \
        dfs.namenode.safemode.extension=0 \
        dfs.namenode.safemode.threshold-pct=1 \
        dfs.namenode.datanode.registration.ip-hostname-check=false \
        dfs.datanode.data.dir=data \
        dfs.datanode.hostname=127.0.0.1 \
        "dfs.datanode.address=127.0.0.1:$DATANODE_PORT" \
        "dfs.datanode.ipc.address=127.0.0.1:$DATANODE_IPC_PORT" \
        dfs.datanode.http.address=127.0.0.1:0 \
        dfs.heartbeat.interval=1s \
        dfs.block.scanner.volume.bytes.per.second=0
}

YARN_PORTS=(RM_PORT RM_SCHEDULER_PORT RM_TRACKER_PORT RM_ADMIN_PORT RM_WEB_PORT)

# configure_yarn MEMORY_MB SETTING...: with that much memory in each NodeManager.
configure_yarn() {
    local rm=yarn.resourcemanager nm=yarn.nodemanager queues=yarn.scheduler.capacity
    site_xml "${@:2}" \
        $rm.hostname=127.0.0.1 \
        "$rm.address=127.0.0.1:$RM_PORT" \
        "$rm.scheduler.address=127.0.0.1:$RM_SCHEDULER_PORT" \
        "$rm.resource-tracker.address=127.0.0.1:$RM_TRACKER_PORT" \
        "$rm.admin.address=127.0.0.1:$RM_ADMIN_PORT" \
        "$rm.webapp.address=127.0.0.1:$RM_WEB_PORT" \
        $rm.nodemanagers.heartbeat-interval-ms=300 \
        $rm.connect.retry-interval.ms=1000 \
        yarn.scheduler.minimum-allocation-mb=256 \
        $nm.hostname=127.0.0.1 \
        $nm.bind-host=127.0.0.1 \
        $nm.{address,localizer.address,webapp.address}=127.0.0.1:0 \
        "$nm.local-dirs=$PWD/\${node}/local" \
        "$nm.log-dirs=$PWD/\${node}/logs" \
        "$nm.resource.memory-mb=$1" \
        $nm.resource.cpu-vcores=8 \
        $nm.vmem-check-enabled=false \
        $nm.log-container-debug-info.enabled=false \
        $nm.disk-health-checker.max-disk-utilization-per-disk-percentage=100 \
        $nm.env-whitelist=JAVA_HOME,JAVA_TOOL_OPTIONS,LANG,PATH,SPARK_LOCAL_IP \
        >conf/yarn-site.xml
    site_xml \
        $queues.root.queues=default,training \
        $queues.root.{default,training}.{capacity=50,user-limit-factor=2} \
        $queues.maximum-am-resource-percent=1 \
        $queues.node-locality-delay=-1 \
        >conf/capacity-scheduler.xml
}

# start_nodemanager NAME [JAVA_OPTION]: its containers get that, and none of the caller's variables.
start_nodemanager() {
    local java
    java=$(readlink -f "$(command -v "${HADOOP_JAVA[0]}")")
    if [[ -f resources/QuickLocalFs.class ]] || { [[ -x ${java}c ]] &&
        "${java}c" -proc:none -cp 'jars/*' -d resources "$SERVICES/yarn/QuickLocalFs.java"; }; then
        # The part that unpacks ignores -D, and clients must not see this, so not in core-site.xml.
        site_xml fs.AbstractFileSystem.file.impl=QuickLocalFs >resources/hadoop-site.xml
    fi
    start_daemon "$1" env -i PATH=/usr/bin:/bin LANG=C.UTF-8 "JAVA_HOME=${java%/bin/java}" \
        SPARK_LOCAL_IP=127.0.0.1 "JAVA_TOOL_OPTIONS=${QUICK_START[*]} ${2:-}" \
        "$java" "${HADOOP_JAVA[@]:1}" "-Dnode=$1" $NODEMANAGER
}

await_nodemanagers() {
    wait_until 180 python "$SERVICES/yarn/ready.py" "$RM_WEB_PORT" "$1"
}
