#!/usr/bin/env bash
# Usage: launch.sh NAME CONFIG [a.b=value ...] [OPTIONS]
#        launch.sh NAME DRIVER.py [OPTIONS] [-- ARGUMENT ...]
#
# Copies the config or the Python program to every worker and starts it there. The run goes on when this returns.

source "$(dirname "$0")/lib/common.sh"
source "$scripts/lib/inputs.sh"
parse_arguments 'NAME CONFIG ...' '' "$@"
program=${operands[0]} arguments=("${operands[@]:1}")
check_program "$program" "${arguments[@]}"

# Each worker guards itself too, but the idle ones must not start while another is busy.
states=$(run_states)
[[ $states != *running* ]] || refuse "jaxrl is running on $name. Wait for it, or end it with stop.sh."

if is_driver "$program"; then
  copy_to_workers driver.py "$program"
  # It keeps its place among the copied files, so that it can import its neighbours.
  is_inside_working_directory "$program" || program=${program##*/}
else
  copy_to_workers config.yaml "$program"
  program=config.yaml
fi
worker launch "$(date +%s)-$$" "$program" "${arguments[@]}" ||
  fail "the run did not start on every worker. See status.sh, and run stop.sh before you launch again."
report "launched on $name. Follow the run with logs.sh."
