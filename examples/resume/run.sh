#!/bin/sh
# Trains twice against a running coordinator: undisturbed, then with a worker killed at step 12.
# Both runs end with the same loss.
set -eu
: "${MESHGATE_COORDINATOR:?set it to the address of a running meshgate-coordinator}"
train="$(dirname "$0")/train.py"
checkpoints=$(mktemp -d)
trap 'rm -r "$checkpoints"' EXIT
worker() { name=$1; shift; MESHGATE_NAME=$name python -u "$train" "$checkpoints/$MESHGATE_JOB" "$@"; }

export MESHGATE_JOB="calm-$$"
worker node-0 & worker node-1 &
worker node-2
wait

export MESHGATE_JOB="disturbed-$$"
worker node-0 & worker node-1 --die-at 12 & worker node-2 &
# Whoever joins a job that is already full is a spare.
until [ -e "$checkpoints/$MESHGATE_JOB" ]; do sleep 0.1; done
worker spare
wait
