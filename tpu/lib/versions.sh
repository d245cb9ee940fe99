# shellcheck shell=bash
# shellcheck disable=SC2034  # The scripts that source this file read its variables.
# The stack that every worker gets.

uv_version=0.13.15
python_version=3.11 # A version of uv always downloads the same patch release.
lock_file=constraints-tpu.txt # In the checkout.
