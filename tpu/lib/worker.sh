#!/usr/bin/env bash
# The half of the scripts that runs on each TPU worker (Ubuntu): worker.sh FUNCTION [ARGUMENT...]
#
# Whatever uses the TPU or changes the installation holds run/lock. The kernel releases it however the
# process ends, so neither a crash nor a reboot leaves a run that only looks alive.
set -euo pipefail

cd ~/jaxrl-tpu
root=$PWD
mkdir -p run work
# With every logger, since a setup does not know which configs will be launched.
extras=tpu,wandb,trackio,mlflow

# Names the worker on each line, and spells out what a terminal would obey: controls, and marks that reorder text.
label() {
  WORKER=${HOSTNAME##*-w-} LC_ALL=C perl -pe '
    BEGIN { $| = 1 }
    s/[\x00-\x08\x0b-\x1f\x7f]|\xc2[\x80-\x9f]|\xe2\x80[\xa8-\xae]|\xe2\x81[\xa6-\xa9]/sprintf "\\x%*v02x", "\\x", $&/ge;
    s/^/worker $ENV{WORKER}: /'
}
quit() { label <<<"$2" >&2 && exit "$1"; }
is_running() { ! flock --shared --nonblock run/lock true; }

take_lock() {
  exec 9>run/lock
  # The short wait outlasts is_running, which takes the lock for a moment.
  if ! flock --timeout 0.5 9; then
    [[ -f run/pid ]] || quit 75 "another setup is going on. Wait for it."
    quit 2 "jaxrl is running. Wait for it, or end it with stop.sh."
  fi
  rm -f run/{launch,pid,status,stopped,finished}
}

# Exports what --env and --secret gave. They may overwrite this script's variables, so call it in a subshell.
load_environment() {
  while IFS= read -r -d ''; do export "${REPLY?}"; done <"$root/environment"
}

# exec_in_work PROGRAM ARGUMENT...: becomes a program of the virtual environment, and records its process id.
exec_in_work() {
  echo $BASHPID >run/pid
  cd work
  set -- "$root/venv/bin/$1" "${@:2}"
  load_environment
  PYTHONUNBUFFERED=1 PATH=${1%/*}:$PATH exec "$@"
}

set_up() {
  trap 'rm -rf "$root/incoming"' EXIT
  take_lock
  # This file arrives last, so a worker that has it is completely set up.
  rm -rf worker.sh source packages.txt
  mkdir source
  tar -xzf incoming/source.tgz -C source
  [[ ! -f incoming/copies.tgz ]] || replace_copies
  install -m 600 incoming/environment environment
  if [[ -f incoming/token ]]; then
    (load_environment && install -D -m 600 incoming/token "${HF_HOME:-$HOME/.cache/huggingface}/token")
  fi

  # shellcheck source=versions.sh
  source source/tpu/lib/versions.sh
  install_stack || quit 75 "cannot install the pinned stack. See the reason above."
  [[ ! -s incoming/requirements.txt ]] || install_requirements || explain_requirements
  mv incoming/worker.sh .
  label <<<"set up"
}

# Removes what earlier setups put under the copied paths, and unpacks the new files. What a run wrote there stays.
# `sent` tells the two apart: it has a hard link to each file that a setup brought.
replace_copies() {
  local path
  mkdir -p sent incoming/copies
  tar -xzf incoming/copies.tgz -C incoming/copies
  chmod -R u+w incoming/copies # Nothing could be removed from a read-only folder.
  while IFS= read -r -d '' path; do
    [[ -e sent/$path ]] || continue
    (cd sent && find "./$path" -depth -print0) >incoming/outdated
    perl -0ne 'chomp; for $file ("work/$_", "sent/$_") { unlink $file or rmdir $file }' incoming/outdated
  done <incoming/copied-paths
  cp --archive --link --force incoming/copies/. sent
  cp --archive --link --force incoming/copies/. work
}

with_environment() (load_environment && exec "$@")
uv() { with_environment "$root/uv-$uv_version/bin/uv" --quiet --no-config "$@"; }
uv_pip() { uv pip "$@" --python "$root/venv/bin/python"; }

install_stack() {
  # The image's Python is too old for JAX. It only installs uv, which fetches a newer one.
  if [[ ! -x uv-$uv_version/bin/uv ]]; then
    with_environment python3 -m pip install --quiet --target "uv-$uv_version" "uv==$uv_version" || return
  fi
  if [[ $(venv/bin/python --version 2>&1) != "Python $python_version".* ]]; then
    # uv's own build, since Ubuntu 22.04's 3.11 is a release candidate. An --env can overrule that.
    UV_MANAGED_PYTHON=1 uv venv --clear --python "$python_version" venv || return
  fi
  uv_pip install --constraint "source/$lock_file" --build-constraint "source/$lock_file" \
    --reinstall-package jaxrl "./source[$extras]"
}

# Leaves the versions that it chose in packages.txt, which installs the same again as a requirements file.
install_requirements() (
  cd work || return
  # With jaxrl among them, a package that needs it gets this checkout, and none moves what jaxrl needs.
  cat ../incoming/requirements.txt - <<<"../source[$extras]" |
    uv_pip compile - --constraint "../source/$lock_file" --no-emit-package jaxrl --no-header --no-annotate \
      --emit-index-url --emit-find-links --output-file .packages.txt >/dev/null || return
  uv_pip install --no-deps --requirement .packages.txt || return
  chmod 600 .packages.txt # An index's address may hold a password.
  mv .packages.txt ../packages.txt
)

# uv's status does not tell a mistake from an outage, so this asks the index for a package that it has.
explain_requirements() {
  rm -f work/.packages.txt
  uv_pip compile - --no-cache <<<"uv==$uv_version" &>/dev/null || quit 75 "the package index does not answer."
  quit 2 "cannot install --pip and --requirements beside the versions in $lock_file. See the reason above."
}

# launch ID PROGRAM [ARGUMENT...]: PROGRAM is config.yaml, or the driver's path in the working directory.
launch() {
  local id=$1 program=$2
  # gcloud repeats a command when its connection drops.
  if [[ -f run/launch && $(<run/launch) == "$id" ]]; then return; fi
  take_lock
  echo "$id" >run/launch
  if [[ $program == *.py ]]; then install -D -m 644 driver.py "work/$program"; else program=$root/$program; fi
  touch run/log
  wc --bytes <run/log >run/log-start
  # With a session of its own and none of ssh's streams, the run outlives the connection. It inherits the lock.
  setsid --fork bash worker.sh train "$program" "${@:3}" </dev/null &>>run/log
  until [[ -s run/pid ]]; do sleep 0.1; done
}

# Runs the program, and records how it ends.
train() {
  local status=0 signalled=false
  # At shutdown systemd sends both to all that an ssh login started. Bash runs the trap once the program has ended.
  trap 'signalled=true' TERM HUP
  echo "$(date -u '+%F %T UTC') jaxrl train $*"
  (exec_in_work python "$root/source/tpu/lib/run.py" "$root/run/finished" "$@") || status=$?
  if $signalled && ((status < 128)); then
    status=143 # A driver may have caught the signal, or failed because of the shutdown.
  elif ((status == 0)) && [[ ! -f run/finished ]]; then
    echo "error: the process exited with status 0 before the run had finished. Look for a call of exit()."
    status=1
  fi
  echo $status >run/status
  # What a process pool leaves behind would keep the lock, and perhaps the TPU. This group holds the run alone.
  kill -KILL 0
}

selfcheck() {
  take_lock
  exec_in_work jaxrl selfcheck "$@" 2>&1 | label
}

state() {
  if is_running; then
    if [[ -f run/stopped ]]; then echo "running, and being stopped"; else echo running; fi
  elif [[ ! -s run/status ]]; then
    echo idle
  elif [[ -f run/stopped ]]; then
    echo "stopped with status $(<run/status)"
  else
    echo "exited with status $(<run/status)"
  fi | label
}

# The state, and the newest checkpoint that the latest launch has written or resumed from.
progress() {
  state
  [[ -f run/launch && -f run/log-start ]] || return 0
  tail --bytes="+$(($(<run/log-start) + 1))" run/log |
    sed -nE 's/^(Step ([0-9]+) is saved|Resuming from step ([0-9]+))\..*/checkpoint \2\3/p' | tail --lines=1 | label
}

logs() {
  local follow=()
  if is_running && [[ -s run/pid ]]; then follow=(--follow "--pid=$(<run/pid)" --sleep-interval=0.2); fi
  [[ ! -f run/log ]] || tail --lines="$1" "${follow[@]}" run/log | label
  state
}

stop() {
  local timeout=$1 force=$2
  if is_running; then
    # Tells watch.sh that this SIGTERM is no preemption.
    touch run/stopped
    if ! signal_and_wait TERM "$timeout"; then
      $force || quit 1 "still running after $timeout seconds. Wait longer with --timeout, or kill it with --force."
      signal_and_wait KILL 60 || quit 1 "still running after SIGKILL."
    fi
  fi
  state
}

signal_and_wait() {
  # The process may have ended a moment ago.
  kill "-$1" "$(<run/pid)" 2>/dev/null || true
  flock --shared --timeout "$2" run/lock true
}

"$@"
