<?xml version="1.0" encoding="UTF-8"?>
<!-- Runs the workflow every day at 02:00 UTC. The workflow inherits job.properties. -->
<coordinator-app xmlns="uri:oozie:coordinator:0.5" name="mnist-daily"
                 frequency="0 2 * * *" start="${start}" end="${end}" timezone="UTC">
    <controls>
        <!-- One at a time, or an older run could publish after a newer one. -->
        <concurrency>1</concurrency>
        <!-- Days that were missed are not made up for. -->
        <execution>LAST_ONLY</execution>
    </controls>
    <action>
        <workflow>
            <app-path>${checkout}/jobs/oozie/workflow.xml</app-path>
        </workflow>
    </action>
</coordinator-app>
