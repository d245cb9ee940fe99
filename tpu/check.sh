#!/usr/bin/env bash
# Usage: check.sh CONFIG [a.b=value ...] [OPTIONS]
#
# Checks on this machine what would otherwise fail on a rented TPU: the config against the model and the slice,
# that --copy covers every local path and import, and the buckets. Of a driver it checks the syntax and the imports.
# watch.sh runs it first.

source "$(dirname "$0")/lib/common.sh"
source "$scripts/lib/inputs.sh"
source "$scripts/lib/versions.sh"
parse_arguments 'CONFIG ...' 'tpu|copy|hf-token|pip|requirements|env|secret' "$@"
check_program "${operands[@]}"
read_inputs

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
checkout=${scripts%/*}
# The checkout that the workers get, and not another jaxrl that is installed here.
export PYTHONPATH=$checkout JAX_PLATFORMS=cpu

# Sets `python` to a command that can import jaxrl.
find_python() {
  local candidate uv
  for candidate in python3 "$checkout/.venv/bin/python"; do
    python=("$candidate")
    if $dry_run || "$candidate" "$scripts/lib/check.py" --help &>/dev/null; then return; fi
  done

  say "no Python here has jaxrl's dependencies, so uv installs them in its cache. The first time takes minutes."
  if ! uv=$(command -v uv); then
    uv=$scratch/bin/uv
    python3 -m pip install --quiet --target "$scratch" "uv==$uv_version" || return
  fi
  python=("$scratch/venv/bin/python")
  "$uv" --quiet --no-config venv --python "$python_version" "$scratch/venv" &&
    (cd "$checkout" && "$uv" --quiet --no-config pip install --python "${python[0]}" --constraint "$lock_file" .)
}

if ! find_python; then
  say "jaxrl cannot be installed on this machine, so nothing was checked."
  exit $status_unchecked
fi

# The hub is asked as a worker would ask it: with nothing cached, and with a token only if one is sent.
export HF_HUB_CACHE=$scratch/hub HF_HUB_OFFLINE=0
if ! $hf_token && [[ " ${secrets[*]} " != *' HF_TOKEN '* ]]; then export HF_HUB_DISABLE_IMPLICIT_TOKEN=1; fi

# The names of the variables that the workers get, for lib/loggers.py.
sent=("${variables[@]%%=*}" "${secrets[@]}")
if $hf_token; then sent+=(HF_TOKEN); fi
export JAXRL_SENT_VARIABLES=${sent[*]}

inputs=("${copies[@]/#/--copy=}" "${packages[@]/#/--pip=}" "${requirements[@]/#/--requirements=}")
run "${python[@]}" "$scripts/lib/check.py" --zone="$zone" ${slice:+"--tpu=$slice"} "${inputs[@]}" -- "${operands[@]}"
report "found no mistake."
