"""Predicts whether an order is returned, from a table of numbers, a category and free text.

spark-submit jobs/reviews.py --model URI [--table PARQUET]

With no --table it makes one up, with the columns price, days, region, review and returned.
"""

import argparse
import sys
from typing import Any

from pyspark.sql import DataFrame, SparkSession

import tfos_app as tfos

INPUTS = {name: name for name in ("price", "days", "region", "review")}


def build_model() -> Any:
    import keras
    from keras import layers

    inputs = {name: keras.Input((1,), name=name) for name in ("price", "days")}
    numbers = [layers.Normalization()(each) for each in inputs.values()]
    inputs |= {name: keras.Input((1,), dtype="string", name=name) for name in ("region", "review")}
    # The vocabularies are not known yet, so each layer is told its largest size.
    lookup = layers.StringLookup(max_tokens=16, output_mode="multi_hot", pad_to_max_tokens=True)
    words = layers.TextVectorization(1000, output_sequence_length=12)(inputs["review"])
    text = layers.GlobalAveragePooling1D()(layers.Embedding(1000, 8)(words))
    joined = layers.Concatenate()(
        [*numbers, keras.ops.cast(lookup(inputs["region"]), "float32"), text]
    )
    model = keras.Model(inputs, layers.Dense(1, "sigmoid")(layers.Dense(16, "relu")(joined)))
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])
    return model


def made_up_orders(spark: SparkSession) -> DataFrame:
    """An order comes back for a bad review, or when it is both dear and slow to reach an island."""
    orders = spark.range(6000, numPartitions=2).selectExpr(
        "round(rand(1) * 200, 2) as price",
        "int(rand(2) * 14) as days",
        "element_at(array('north', 'south', 'islands'), int(rand(3) * 3) + 1) as region",
        "'Order ' || id % 7 || element_at(array(' was great', ' is fine', ' came broken'), "
        "int(rand(4) * 3) + 1) as review",
    )
    rule = "review like '%broken' or (region = 'islands' and price > 100 and days > 6)"
    return orders.selectExpr("*", f"int({rule}) as returned")


def train_and_score(spark: SparkSession, args: argparse.Namespace) -> None:
    orders = spark.read.parquet(args.table) if args.table else made_up_orders(spark)
    train, test = orders.fillna("").dropna().randomSplit([0.8, 0.2], seed=0)
    result = tfos.fit(
        build_model,
        train,
        x=INPUTS,
        y="returned",
        adapt=True,
        epochs=args.epochs,
        batch_size=64,
        cluster=tfos.Cluster(workers=2),
        run_dir=args.model,
    )
    scores = tfos.evaluate(args.model, test, x=INPUTS, y="returned")
    tfos.predict(args.model, test, x=INPUTS).show(5, truncate=False)
    print(f"Accuracy: {scores['accuracy']:.2%}\nModel: {result.model_path}")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains on numbers, a category and text.")
    parser.add_argument("--model", required=True, help="run folder, which gets model.keras")
    parser.add_argument("--table", help="Parquet files with the five columns")
    parser.add_argument("--epochs", type=int, default=8)
    return parser.parse_args()


if __name__ == "__main__":
    arguments = parse_args()
    try:
        with SparkSession.builder.appName("reviews").getOrCreate() as session:
            session.sparkContext.setLogLevel("WARN")
            train_and_score(session, arguments)
    except tfos.TfosError as error:
        sys.exit(f"{type(error).__name__}: {error}")
