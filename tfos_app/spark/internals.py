"""The private names of Spark that the data path uses. The tests run on 3.5 and on 4.

Importing this module does not import pyspark.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyspark import RDD, SparkContext
    from pyspark.ml.param import Param, Params
    from pyspark.sql import Column, DataFrame, SparkSession

# Spark takes a user's function for deterministic unless it is told otherwise.
_OPAQUE = ("PYTHON_UDF", "SCALA_UDF", "PLAN_EXPRESSION")
_REPEATABLE = {
    *("Filter", "HadoopFsRelation", "HiveTableRelation", "LocalRelation", "Project", "Range"),
    *("SubqueryAlias", "Union", "View"),
}


def has_running_context() -> bool:
    from pyspark import SparkContext

    context = SparkContext._active_spark_context
    return context is not None and context._jsc is not None


def connect_session() -> "SparkSession | None":
    if (module := sys.modules.get("pyspark.sql.connect.session")) is None:
        return None
    found: SparkSession | None = (
        module.SparkSession.getActiveSession() or module.SparkSession._default_session
    )
    return found


def jvm_of(spark: "SparkSession") -> Any:
    """None for a Spark Connect session."""
    return vars(spark).get("_jvm")


def table_function(spark: Any, handler: type) -> "DataFrame":
    """A call of a Python UDTF in that Connect session. The public way takes the thread's own."""
    from pyspark.sql.connect.dataframe import DataFrame
    from pyspark.sql.connect.udtf import UserDefinedTableFunction

    function = UserDefinedTableFunction(handler, returnType=None)
    return DataFrame(function._build_common_inline_user_defined_table_function(), spark)


def hadoop_settings(spark: "SparkSession") -> Any:
    """Unlike the context's settings, these include what `spark.conf.set` has changed."""
    return spark._jsparkSession.sessionState().newHadoopConf()


def array_bytes(spark: Any, array: "Column", java_name: str, code: str, size: int) -> "Column":
    """A Catalyst expression for the bytes of an array of numbers, which no SQL function gives.

    It views Java's own array as a string, which Spark copies in one go, and never decodes.
    """
    from pyspark.sql import Column, functions

    jvm, is_spark_3 = spark._jvm, spark.version.startswith("3.")
    sql, unsafe = jvm.org.apache.spark.sql, jvm.org.apache.spark.unsafe
    objects, sequence = sql.catalyst.expressions.objects, jvm.PythonUtils.toSeq

    def expression(column: Any) -> Any:
        return column._jc.expr() if is_spark_3 else spark._jsparkSession.expression(column._jc)

    # Passes a null on, returns none of its own, and is deterministic.
    flags = (sequence([]), True, False, True)
    native = sql.types.ObjectType(jvm.Class.forName(code))
    numbers = objects.Invoke(expression(array), f"to{java_name}Array", native, sequence([]), *flags)
    start = functions.lit(getattr(unsafe.Platform, f"{java_name.upper()}_ARRAY_OFFSET"))
    text = objects.StaticInvoke(
        unsafe.types.UTF8String._java_lang_class,
        sql.types.DataTypes.StringType,
        "fromAddress",
        sequence([numbers, *map(expression, (start.cast("long"), functions.size(array) * size))]),
        *flags,
        *([] if is_spark_3 else [jvm.scala.Option.empty()]),
    )
    wrap = sql.Column if is_spark_3 else sql.classic.ExpressionUtils.column
    return Column(wrap(text)).cast("binary")


def java_bytes(data: Any) -> Any:
    """An RDD of bytes, or a DataFrame of one binary column, as a Java RDD of byte arrays."""
    from pyspark import RDD

    if not isinstance(data, RDD):
        as_bytes = data.sparkSession._jvm.org.apache.spark.sql.Encoders.BINARY()
        return getattr(data._jdf, "as")(as_bytes).javaRDD()
    unpickled: Any = data
    unpickled._bypass_serializer = True
    return unpickled._jrdd


def partition_by(context: "SparkContext", sources: Sequence[Any], count: int) -> "RDD[bytes]":
    """The calls of `RDD.partitionBy`, for `java_bytes` that hold by turns a key and a value."""
    from pyspark import RDD
    from pyspark.serializers import NoOpSerializer

    jvm: Any = context._jvm
    keyed: RDD[bytes] = context.union([RDD(each, context, NoOpSerializer()) for each in sources])
    pairs = jvm.PairwiseRDD(keyed._jrdd.rdd()).asJavaPairRDD()
    values = jvm.PythonRDD.valueOfPair(pairs.partitionBy(jvm.PythonPartitioner(count, 0)))
    return RDD(values, context, NoOpSerializer())


def pass_on_settings(spark: Any) -> None:
    """To this thread and its jobs' tasks. Spark does so for a DataFrame's actions, not an RDD's."""
    jvm, session = spark._jvm, spark._jsparkSession
    session.setActiveSession(session)
    settings = jvm.java.util.HashMap(session.sessionState().conf().settings())
    for name in jvm.String.join("\n", settings.keySet()).split("\n"):
        # The others may hold a store's or a catalog's keys, and jobs are logged.
        if not name.startswith("spark.sql.") or name.startswith("spark.sql.catalog."):
            settings.remove(name)
    spark.sparkContext._jsc.sc().getLocalProperties().putAll(settings)


@contextlib.contextmanager
def under_settings(spark: Any) -> Iterator[None]:
    """`pass_on_settings` for the user's thread, which is left as it was."""
    context, session = spark.sparkContext._jsc.sc(), spark._jsparkSession
    properties, active = context.getLocalProperties().clone(), session.getActiveSession()
    pass_on_settings(spark)
    try:
        yield
    finally:
        with contextlib.suppress(Exception):  # if the JVM is gone, the first error says more
            context.setLocalProperties(properties)
            session.setActiveSession(active.get() if active.isDefined() else None)


def is_repeatable(data: Any) -> bool:
    """Whether Spark is known to give the same rows, in the same order, when it recomputes them."""
    if not hasattr(data, "_jdf"):
        return False
    plan = data._jdf.queryExecution().analyzed()
    patterns = data.sparkSession._jvm.org.apache.spark.sql.catalyst.trees.TreePattern
    if not plan.deterministic() or any(
        plan.containsPattern(getattr(patterns, name)()) for name in _OPAQUE
    ):
        return False
    nodes = [plan]
    for node in nodes:
        name, children = node.nodeName(), node.children()
        kind = node.relation().getClass().getSimpleName() if name == "LogicalRelation" else name
        if kind not in _REPEATABLE:
            return False
        nodes += [children.apply(n) for n in range(children.size())]
    return True


def sources_of(frame: Any, most: int) -> list[str]:
    """The first tables and paths that a DataFrame reads. Options, which may hold keys, are not."""
    if not hasattr(frame, "_jdf"):
        return _connect_sources(frame._plan)[:most]
    leaves, found = frame._jdf.queryExecution().analyzed().collectLeaves(), []
    for leaf in map(leaves.apply, range(min(most, leaves.size()))):
        if (kind := leaf.nodeName()) == "HiveTableRelation":
            found.append(leaf.tableMeta().qualifiedName())
        elif kind.startswith("DataSourceV2") or kind == "RelationV2":
            found.append(leaf.table().name())
        elif kind == "LogicalRelation" and leaf.catalogTable().isDefined():
            found.append(leaf.catalogTable().get().qualifiedName())
        elif kind == "LogicalRelation":
            found += _paths_of(leaf.relation(), most)
    return found[:most]


def _paths_of(relation: Any, most: int) -> list[str]:
    if (kind := relation.getClass().getSimpleName()) != "HadoopFsRelation":
        return [f"a {kind}"]
    paths = relation.location().rootPaths()
    return [paths.apply(n).toString() for n in range(min(most, paths.size()))]


def _connect_sources(plan: Any) -> list[str]:
    nodes, found = [plan], []
    for node in nodes:
        parts = vars(node)
        found += [*filter(None, [parts.get("table_name")]), *(parts.get("_paths") or ())]
        nodes += filter(None, map(parts.get, ("_child", "left", "right", "other")))
    return found


def accumulator_updates() -> dict[int, Any]:
    """By their ids, what this process has added to those that it unpickled."""
    from pyspark.accumulators import _accumulatorRegistry

    return {number: each._value for number, each in _accumulatorRegistry.items()}


def add_to_accumulators(updates: dict[int, Any]) -> None:
    """On the driver, as Spark does at the end of a task."""
    from pyspark.accumulators import _accumulatorRegistry

    for number, update in updates.items():
        _accumulatorRegistry[number].add(update)


def param(name: str, doc: str, converter: Callable[[Any], Any] | None = None) -> "Param[Any]":
    """A Param to declare in the class of a Spark ML stage."""
    from pyspark.ml.param import Param, Params

    return Param(Params._dummy(), name, doc, converter)


def accessors(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A Param's setter, which returns its stage, and its getter."""

    def set_value(self: "Params", value: Any) -> "Params":
        return self._set(**{name: value})

    def get_value(self: "Params") -> Any:
        return self.getOrDefault(name)

    return set_value, get_value
