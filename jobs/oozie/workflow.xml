<?xml version="1.0" encoding="UTF-8"?>
<!--
    Prepares MNIST, trains, and publishes the model if it is accurate enough.

    These are shell actions, because Oozie's Spark action runs an old Spark inside its own JVM.
    They go through `env`, because Oozie drops the folder from the name in <exec>.
    No shell reads the arguments.
-->
<workflow-app xmlns="uri:oozie:workflow:1.0" name="mnist">
    <parameters>
        <property><name>nameNode</name></property>
        <property><name>resourceManager</name></property>
        <property><name>checkout</name></property>
        <property><name>sparkConf</name></property>
        <property><name>input</name></property>
        <property><name>root</name></property>
        <property><name>sparkSubmit</name><value>spark-submit</value></property>
        <property><name>hadoopConfDir</name><value>/etc/hadoop/conf</value></property>
        <property><name>epochs</name><value>5</value></property>
        <property><name>workers</name><value>2</value></property>
        <property><name>ps</name><value>1</value></property>
        <property><name>minAccuracy</name><value>0.965</value></property>
    </parameters>

    <global>
        <resource-manager>${resourceManager}</resource-manager>
        <name-node>${nameNode}</name-node>
    </global>

    <start to="prepare"/>

    <action name="prepare" retry-max="2" retry-interval="1">
        <shell xmlns="uri:oozie:shell-action:1.0">
            <exec>env</exec>
            <argument>${sparkSubmit}</argument>
            <argument>--properties-file</argument><argument>spark.conf</argument>
            <argument>mnist_data_setup.py</argument>
            <argument>--input</argument><argument>${input}</argument>
            <argument>--output</argument><argument>${root}/runs/${wf:id()}/tfr</argument>
            <argument>--overwrite</argument>
            <env-var>HADOOP_CONF_DIR=${hadoopConfDir}</env-var>
            <env-var>HADOOP_USER_NAME=${wf:user()}</env-var>
            <file>${sparkConf}#spark.conf</file>
            <file>${checkout}/data_prep/mnist_data_setup.py#mnist_data_setup.py</file>
        </shell>
        <ok to="train"/>
        <error to="failed"/>
    </action>

    <action name="train" retry-max="2" retry-interval="1">
        <shell xmlns="uri:oozie:shell-action:1.0">
            <exec>env</exec>
            <argument>${sparkSubmit}</argument>
            <argument>--properties-file</argument><argument>spark.conf</argument>
            <argument>--conf</argument><argument>spark.executor.instances=${workers + ps}</argument>
            <argument>mnist_spark.py</argument>
            <argument>--mode</argument><argument>train</argument>
            <argument>--images</argument><argument>${root}/runs/${wf:id()}/tfr/train</argument>
            <argument>--model</argument><argument>${root}/runs/${wf:id()}/model</argument>
            <argument>--input_mode</argument><argument>files</argument>
            <argument>--epochs</argument><argument>${epochs}</argument>
            <argument>--workers</argument><argument>${workers}</argument>
            <argument>--ps</argument><argument>${ps}</argument>
            <env-var>HADOOP_CONF_DIR=${hadoopConfDir}</env-var>
            <env-var>HADOOP_USER_NAME=${wf:user()}</env-var>
            <file>${sparkConf}#spark.conf</file>
            <file>${checkout}/jobs/mnist_spark.py#mnist_spark.py</file>
        </shell>
        <ok to="evaluate"/>
        <error to="failed"/>
    </action>

    <action name="evaluate" retry-max="2" retry-interval="1">
        <shell xmlns="uri:oozie:shell-action:1.0">
            <exec>env</exec>
            <argument>${sparkSubmit}</argument>
            <argument>--properties-file</argument><argument>spark.conf</argument>
            <argument>mnist_spark.py</argument>
            <argument>--mode</argument><argument>evaluate</argument>
            <argument>--images</argument><argument>${root}/runs/${wf:id()}/tfr/test</argument>
            <argument>--model</argument><argument>${root}/runs/${wf:id()}/model</argument>
            <argument>--input_mode</argument><argument>files</argument>
            <argument>--min_accuracy</argument><argument>${minAccuracy}</argument>
            <env-var>HADOOP_CONF_DIR=${hadoopConfDir}</env-var>
            <env-var>HADOOP_USER_NAME=${wf:user()}</env-var>
            <file>${sparkConf}#spark.conf</file>
            <file>${checkout}/jobs/mnist_spark.py#mnist_spark.py</file>
        </shell>
        <ok to="publish"/>
        <error to="failed"/>
    </action>

    <action name="publish" retry-max="2" retry-interval="1">
        <shell xmlns="uri:oozie:shell-action:1.0">
            <exec>env</exec>
            <argument>${sparkSubmit}</argument>
            <argument>--properties-file</argument><argument>spark.conf</argument>
            <argument>publish_model.py</argument>
            <argument>--model</argument><argument>${root}/runs/${wf:id()}/model</argument>
            <argument>--to</argument><argument>${root}/published</argument>
            <env-var>HADOOP_CONF_DIR=${hadoopConfDir}</env-var>
            <env-var>HADOOP_USER_NAME=${wf:user()}</env-var>
            <file>${sparkConf}#spark.conf</file>
            <file>${checkout}/jobs/publish_model.py#publish_model.py</file>
        </shell>
        <ok to="done"/>
        <error to="failed"/>
    </action>

    <kill name="failed">
        <message>${wf:lastErrorNode()} failed: ${wf:errorMessage(wf:lastErrorNode())}</message>
    </kill>

    <end name="done"/>
</workflow-app>
