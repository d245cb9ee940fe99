#!/usr/bin/env bash
# Usage: setup.sh NAME [OPTIONS]
#
# Installs the pinned stack and this checkout of jaxrl on every worker, and sends your files, packages and variables.
# Run it again, with all its options, after you change the code or the data.

source "$(dirname "$0")/lib/common.sh"
source "$scripts/lib/inputs.sh"
parse_arguments NAME 'copy|hf-token|pip|requirements|env|secret' "$@"
read_inputs
for file in "${checkout_files[@]}"; do check_readable "jaxrl's checkout" "${scripts%/*}/$file"; done

staging=$(mktemp -d)
trap 'rm -rf "$staging"' EXIT
files=("$scripts/lib/worker.sh")

pack() {
  files+=("$staging/$1")
  run tar -czf "$staging/$1" "${tar_options[@]}" "${@:2}"
}

# send FILE COMMAND...: sends what the command prints. Secrets travel so, and never on a command line.
send() {
  files+=("$staging/$1")
  $dry_run || "${@:2}" >"$staging/$1"
}

print_requirements() {
  local line
  for line in "${packages[@]}" "${requirements[@]/#/--requirement }"; do printf '%s\n' "$line"; done
}

print_environment() {
  local variable
  for variable in "${variables[@]}"; do printf '%s\0' "$variable"; done
  for variable in "${secrets[@]}"; do printf '%s=%s\0' "$variable" "${!variable}"; done
}

pack source.tgz -C "$scripts/.." "${checkout_files[@]}"
copies+=("${requirements[@]}")
if ((${#copies[@]})); then
  pack copies.tgz -- "${copies[@]}"
  send copied-paths printf '%s\0' "${copies[@]}"
fi
send requirements.txt print_requirements
send environment print_environment
if $hf_token; then send token printf %s "$HF_TOKEN"; fi

on_workers "rm -rf $remote_root/incoming && mkdir -p $remote_root && mkdir -m 700 $remote_root/incoming"
copy_to_workers incoming/ "${files[@]}"
on_workers "bash $remote_root/incoming/worker.sh set_up"
report "$name is set up. Try it with selfcheck.sh, or train with launch.sh."
