#!/usr/bin/env bash
# Usage: watch.sh NAME TYPE CONFIG [a.b=value ...] [OPTIONS]
#        watch.sh NAME TYPE DRIVER.py [OPTIONS] [-- ARGUMENT ...]
#
# Sees a run through to its end. It creates the TPU if there is none, sets it up and launches the run, and does
# so again after each preemption. It ends when the run finishes or fails, or when you stop the run or delete
# the TPU. Keep it running on a machine that stays awake; after Ctrl-C the same command picks the run up again.

source "$(dirname "$0")/lib/common.sh"
source "$scripts/lib/inputs.sh"
create_options='spot|queued|runtime|create-flag|autocheckpoint-enabled'
setup_options='copy|hf-token|pip|requirements|env|secret'
parse_arguments 'NAME TYPE CONFIG ...' "$create_options|$setup_options|no-check|retries|delete" "$@"
type=${operands[0]} program=${operands[1]} arguments=("${operands[@]:2}")
read_inputs

# When one worker is preempted the others crash, and Google may report the preemption only later.
checks_to_believe_failure=4
checks_without_answer=30

cache=${XDG_CACHE_HOME:-$HOME/.cache}/jaxrl/watch
extras=("${packages[@]/#/--pip=}" "${requirements[@]/#/--requirements=}")
work=$PWD pins=''

# step SCRIPT 'option|option' ARGUMENT...: runs another script, and passes on the options of that kind.
step() {
  local option passed=() pattern="^--(${2:+$2|}zone|project|dry-run)(=|\$)"
  for option in "${given[@]}"; do
    if [[ $option =~ $pattern ]]; then passed+=("$option"); fi
  done
  "$BASH" "$scripts/$1.sh" "${passed[@]}" "${@:3}"
}
create() { step create "$create_options" "$name" "$type" "$@"; }
launch() { (cd "$work" && step launch '' "$name" "$@" -- "$program" "${arguments[@]}"); }
delete() { step delete '' "$name"; }
stop() { step stop '' "$name" --force; }
set_up() { (cd "$work" && step setup 'copy|hf-token|env' "$name" "${secrets[@]/#/--secret=}" "$@"); }

# A rough reading of the config, for a machine on which check.sh cannot run.
saves_to_bucket() {
  local override directory
  directory=$(sed -nE "s/^[^#]*output_dir[\"']? *: *//p" "$program")
  for override in "${arguments[@]}"; do
    if [[ $override == output_dir=* ]]; then directory=${override#*=}; fi
  done
  [[ ${directory#[\"\']} == gs://* ]]
}

# From here on the scripts use a copy of the checkout and of the user's files, so that every start sends the same.
take_snapshot() {
  local files=("${copies[@]}" "${requirements[@]}")
  mkdir -p "$cache"
  snapshot=$(mktemp -d "$cache/snapshot.XXXXXX")
  trap 'rm -rf "$snapshot"' EXIT
  mkdir "$snapshot/checkout" "$snapshot/work"
  tar -cf - "${tar_options[@]}" -C "$scripts/.." "${checkout_files[@]}" | tar -xf - -C "$snapshot/checkout"
  if is_inside_working_directory "$program"; then
    files+=("$program")
  else
    cp "$program" "$snapshot/"
    program=$snapshot/${program##*/}
  fi
  if ((${#files[@]})); then tar -cf - "${tar_options[@]}" -- "${files[@]}" | tar -xf - -C "$snapshot/work"; fi
  scripts=$snapshot/checkout/tpu work=$snapshot/work
}

# Where the versions of the extra packages are kept until the run finishes. The same command finds them after Ctrl-C.
pins_file() {
  local digest
  digest=$({ quote "${operands[@]}" "${packages[@]}" && cat -- "$scripts/../$lock_file" "${requirements[@]}"; } | cksum)
  echo "$cache/$name-${digest%% *}.txt"
}

is_running() { [[ $(run_states 2>/dev/null) == *running* ]]; }

# Sets the workers up with the versions that the first setup chose.
install() {
  local status=0
  if [[ -s $pins ]]; then
    say "the extra packages have the versions in $pins."
    cp "$pins" "$work/.pins.txt" && set_up --requirements=.pins.txt
    return
  fi
  set_up "${extras[@]}" || status=$?
  if ((status == 2)) && ! is_running; then refuse "the setup failed because of a mistake. $name is still billed."; fi
  ((status == 0)) || return 1
  [[ $pins ]] || return 0
  transfer "$name:$remote_root/packages.txt" "$snapshot/pins" --worker=0 && mv "$snapshot/pins" "$pins"
}

# Gets a run going, or finds one.
start() {
  local state status=0
  state=$(settled_state) || return
  case $state in
    READY | ABSENT) ;;
    STOPPED) refuse "$name is stopped. Start it with gcloud, or delete it with delete.sh." ;;
    *) delete || return ;;
  esac
  if [[ $state != READY ]]; then
    create || status=$?
    ((status != 2)) || exit 2
    ((status == 0)) || return 1
  elif is_running; then
    say "jaxrl is already running on $name. Watching that run."
    launched_here=false
    return
  fi
  install && launch && launched_here=true
}

# Prints one word for the workers' states. The first case that holds explains what the other workers did.
verdict() {
  if grep -q stopped <<<"$1"; then
    echo stopped
  elif grep -qE '(idle|status (129|130|137|143))$' <<<"$1"; then
    echo interrupted
  elif grep -q 'status 2$' <<<"$1"; then
    echo refused
  elif grep -q 'status 75$' <<<"$1"; then
    echo interrupted
  elif grep -qvE '(running|status (0|134))$' <<<"$1"; then
    echo failed
  elif grep -q 'status 134$' <<<"$1"; then
    echo interrupted # These workers lost touch with the others.
  elif grep -q 'running$' <<<"$1"; then
    echo running
  else
    echo finished
  fi
}

# Sets `state` to the TPU's state, or to the verdict on its run. A new checkpoint resets the count of retries.
look() {
  local answers newest status=0
  state=$(settled_state) || state=unreachable
  [[ $state == READY ]] || return 0
  answers=$(ask_workers progress) || status=$?
  if ((status == 2)); then
    state=interrupted # A worker has lost its installation.
  elif ((status != 0)) || [[ -z $answers ]]; then
    state=unreachable
  else
    state=$(verdict "$(grep -v ': checkpoint ' <<<"$answers")")
    newest=$(sed -n 's/.*: checkpoint //p' <<<"$answers")
    if [[ $newest && $newest != "$checkpoint" ]]; then checkpoint=$newest retry=0; fi
  fi
}

# Returns when the run has finished (0) or is worth starting again (1). Exits on any other end.
follow() {
  local state previous='' checks=0
  while true; do
    sleep $poll_seconds
    look
    [[ $state == "$previous" ]] || checks=0
    previous=$state checks=$((checks + 1))

    case $state in
      running) ;;
      finished) return 0 ;;
      stopped) say "the run was stopped with stop.sh. $name is still billed." && exit 143 ;;
      ABSENT | STOPPED) fail "$name is $state, which is not a preemption. Leaving it so." ;;
      unreachable) ((checks < checks_without_answer)) || fail "$name does not answer. The run may still be going." ;;
      refused) give_up 2 "the run met a mistake in the config or the data." ;;
      failed) ((checks < checks_to_believe_failure)) || give_up 1 "the run failed, and not by preemption." ;;
      interrupted)
        say "the run was interrupted."
        stop # Workers that still wait for the missing one.
        step logs '' "$name" --lines=5
        return 1
        ;;
      *) say "$name is $state." && return 1 ;;
    esac
  done
}

give_up() {
  stop
  step logs '' "$name"
  say "$2 $name is still billed."
  exit "$1"
}

# Find the mistakes that can be found before anything costs money.
plan=$(create --dry-run && set_up "${extras[@]}" --dry-run && launch --dry-run)
is_driver "$program" || saves_to_bucket || refuse "a preempted TPU loses its disks. Add output_dir=gs://BUCKET/FOLDER."
if $check; then
  status=0
  step check 'copy|hf-token|pip|requirements|env' --tpu="$type" "${secrets[@]/#/--secret=}" \
    -- "$program" "${arguments[@]}" || status=$?
  ((status == 0 || status == status_unchecked)) || exit $status
fi
if $dry_run; then
  echo "$plan"
  step status '' "$name"
  say "after a preemption these commands come first. With --delete they also come last."
  delete
  exit
fi

# Pinned, so that a later 'gcloud config set project' cannot turn the deletions on another project.
project=${project:-$(gcloud config get project)}
[[ $project ]] || refuse "gcloud has no default project. Give one with --project."
given+=("--project=$project")

take_snapshot
if ((${#extras[@]})); then pins=$(pins_file); fi

retry=0 checkpoint=''
while true; do
  if start && follow; then
    # A run that was found here may be another one. If it was this one, launching it again ends at once.
    if $launched_here; then break; else continue; fi
  fi
  ((retry++ < retries)) ||
    fail "giving up after $retries retries with no new checkpoint. If $name still exists, it may still be billed."
  say "retry $retry of $retries."
  sleep $poll_seconds
done

say "the run has finished."
[[ -z $pins ]] || rm -f "$pins"
if $delete; then delete; else say "$name is still billed. Delete it with delete.sh."; fi
