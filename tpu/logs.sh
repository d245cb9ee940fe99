#!/usr/bin/env bash
# Usage: logs.sh NAME [OPTIONS]
#
# Shows the run's output and follows it until the run ends. Ctrl-C leaves the run going.
# It reads every worker, because the one that logs need not be worker 0.

source "$(dirname "$0")/lib/common.sh"
parse_arguments NAME lines "$@"

worker logs "$log_lines"
