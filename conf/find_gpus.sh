#!/usr/bin/env bash
# Tells Spark which GPUs this container has. UUIDs mean the same inside and outside it.
set -euo pipefail
addresses=$(nvidia-smi --query-gpu=uuid --format=csv,noheader | sed 's/.*/"&"/' | paste -sd ,)
echo "{\"name\": \"gpu\", \"addresses\": [$addresses]}"
