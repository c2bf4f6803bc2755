"""Makes a run's model the current one in a folder, which also keeps the earlier ones.

spark-submit jobs/publish_model.py --model RUN_FOLDER --to URI
"""

import argparse
import sys

from pyspark.sql import SparkSession

import tfos_app as tfos


def main() -> None:
    parser = argparse.ArgumentParser(description="Publishes a trained model.")
    parser.add_argument("--model", required=True, help="a finished run's folder, or a .keras file")
    parser.add_argument("--to", required=True, help="folder that gets model.keras and versions")
    args = parser.parse_args()
    # The session gives paths the meaning that they have in the other jobs, and YARN expects one.
    with SparkSession.builder.appName("publish_model").getOrCreate():
        print(f"Published {tfos.publish(args.model, args.to)}")


if __name__ == "__main__":
    try:
        main()
    except tfos.TfosError as error:
        sys.exit(f"{type(error).__name__}: {error}")
