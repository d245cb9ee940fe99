#!/usr/bin/env bash
# Usage: selfcheck.sh NAME [OPTIONS]
#
# Runs 'jaxrl selfcheck' on all workers at once, and fails if it fails on any.

source "$(dirname "$0")/lib/common.sh"
parse_arguments NAME 'output-dir|speed' "$@"

flags=()
if [[ $output_dir ]]; then flags+=(--output-dir "$output_dir"); fi
if $speed; then flags+=(--speed); fi
worker selfcheck "${flags[@]}"
