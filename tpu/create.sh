#!/usr/bin/env bash
# Usage: create.sh NAME TYPE [OPTIONS]
#
# Creates a TPU and waits until it is ready. TYPE is a slice such as v4-8, v5e-16, v5p-32 or v6e-8.
# Google bills for the TPU until delete.sh deletes it.

source "$(dirname "$0")/lib/common.sh"
parse_arguments 'NAME TYPE' 'spot|queued|runtime|create-flag|autocheckpoint-enabled' "$@"
type=${operands[0]/#v5e-/v5litepod-}

case ${type%-*} in
  v4) image=tpu-ubuntu2204-base ;;
  v5litepod) image=v2-alpha-tpuv5-lite ;;
  v5p) image=v2-alpha-tpuv5 ;;
  v6e) image=v2-alpha-tpuv6e ;;
  *) image='' ;;
esac
[[ $image && $type =~ -[0-9]+$ ]] || refuse "'${operands[0]}' is not a TPU type. Use v4-N, v5e-N, v5p-N or v6e-N."

# With several workers, gcloud's scp fails if the agent holds keys but not its own, and stalls at a passphrase.
check_ssh_key() {
  local key=$HOME/.ssh/google_compute_engine held fingerprint
  if held=$(ssh-add -l 2>/dev/null); then
    [[ -f $key ]] || refuse "gcloud has no ssh key yet. Run: $(quote ssh-keygen -f "$key") && $(quote ssh-add "$key")"
    fingerprint=$(ssh-keygen -lf "$key" | awk '{ print $2 }')
    [[ $held == *"$fingerprint"* ]] || refuse "ssh-agent does not hold gcloud's key. Run: $(quote ssh-add "$key")"
  elif [[ -f $key ]] && ! ssh-keygen -y -P '' -f "$key" &>/dev/null; then
    refuse "gcloud's key needs a passphrase. Start ssh-agent if there is none, and run: $(quote ssh-add "$key")"
  fi
}
if ((10#${type##*-} > 8)); then check_ssh_key; fi

flags=(--accelerator-type="$type" "${create_flags[@]}")
if $spot; then flags+=(--spot); fi

state=$(tpu_state)
[[ $state == ABSENT ]] || refuse "$name already exists in $zone, and is $state. Use it, or delete it with delete.sh."

if $autocheckpoint; then flags+=(--autocheckpoint-enabled) && track=alpha; fi
if $queued; then
  tpus queued-resources create "$name" --node-id="$name" --runtime-version="${runtime:-$image}" "${flags[@]}"
  report "the request stays in the queue if you press Ctrl-C. delete.sh withdraws it."
else
  tpus tpu-vm create "$name" --version="${runtime:-$image}" "${flags[@]}"
fi

track=''
if $dry_run; then exit; fi
state=$(settled_state)
[[ $state == READY ]] || fail "$name is $state. Delete it with delete.sh before you try again."
say "$name is ready. Install jaxrl on it with setup.sh."
