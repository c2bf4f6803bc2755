"""From a cluster to its launcher."""

from tfos_app.cluster.launchers.base import Launcher
from tfos_app.cluster.launchers.commands import CommandLauncher, LocalLauncher
from tfos_app.cluster.launchers.joined.external import ExternalCluster
from tfos_app.cluster.launchers.slurm.launcher import slurm_launcher
from tfos_app.cluster.launchers.ssh import HostsLauncher
from tfos_app.cluster.needs import Needs
from tfos_app.cluster.topology import nodes_of
from tfos_app.spec import Cluster, Hosts, Slurm, Spark, TensorFlowOnSpark


def launcher_for(cluster: Cluster, needs: Needs) -> Launcher:
    if isinstance(cluster.launcher, TensorFlowOnSpark):
        from tfos_app.cluster.launchers.spark.tensorflowonspark import TensorFlowOnSparkLauncher

        return TensorFlowOnSparkLauncher(cluster, needs)
    if isinstance(cluster.launcher, Spark):
        from tfos_app.cluster.launchers.spark.launcher import SparkLauncher

        return SparkLauncher(cluster, needs)
    return _command_launcher(cluster)


def describe_launch(cluster: Cluster) -> str:
    """The plan, for people. Nothing is started."""
    names = ", ".join(node.name for node in nodes_of(cluster))
    if isinstance(cluster.launcher, TensorFlowOnSpark):
        return f"Launcher: tensorflowonspark, with an executor of one slot for each node\n  {names}"
    if isinstance(cluster.launcher, Spark):
        return (
            f"Launcher: Spark, as tasks\n  {names}\n"
            "  Each node takes a task slot, except that on a local master only workers do"
            + (f"\n  It grows to {cluster.most_workers} workers" if cluster.is_elastic else "")
        )
    if isinstance(cluster.launcher, ExternalCluster):
        return cluster.launcher.describe()
    return _command_launcher(cluster).describe()


def _command_launcher(cluster: Cluster) -> CommandLauncher:
    match cluster.launcher:
        case Hosts() as hosts:
            return HostsLauncher(cluster, hosts)
        case Slurm() as slurm:
            return slurm_launcher(cluster, slurm)
        case _:
            return LocalLauncher(cluster)
