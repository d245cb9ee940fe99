# shellcheck shell=bash
# shellcheck disable=SC2034  # The scripts that source this file read its variables.
# What the scripts share: options, messages and calls to gcloud. Written for bash 3.2, which macOS ships.

# Not -u: bash 3.2 takes an empty array for an unset one.
set -eo pipefail

scripts=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
remote_root=jaxrl-tpu # In each worker's home folder.
poll_seconds=60
status_unchecked=69 # From check.sh, on a machine that cannot run jaxrl.

say() {
  local text=$*
  [[ $text != *[[:cntrl:]]* ]] || text=$(quote "$text")
  printf '%s: %s\n' "${0##*/}" "$text" >&2
}
refuse() { say "$@" && exit 2; }
fail() { say "$@" && exit 1; }

# Options

all_options="\
  --spot              use spot capacity, which is cheaper and can be preempted
  --queued            wait in Google's queue when there is no capacity
  --runtime VERSION   the VM image (default: the one Google names for the generation)
  --create-flag FLAG  one more flag for gcloud's create command; repeatable
  --autocheckpoint-enabled  have Google send SIGTERM, and wait five minutes, before maintenance
  --copy PATH         copy this file or folder to the same relative path on every worker; repeatable
  --hf-token          send your Hugging Face token (\$HF_TOKEN, or the one that 'hf auth login' saved)
  --pip PACKAGE       install this too, such as 'math-verify>=0.7'; repeatable
  --requirements FILE  install what this file lists too; repeatable
  --env NAME=VALUE    set a variable for the installation and the run; repeatable
  --secret NAME[=FILE]  the same, with the value that NAME has here, or that FILE holds; repeatable
  --tpu TYPE          the slice that the mesh must fit, such as v5e-16
  --no-check          do not run check.sh first
  --retries N         how many times to start again with no new checkpoint in between (default: 20)
  --delete            delete the TPU when the run has finished
  --lines N           how many earlier lines to show from each worker (default: 20)
  --timeout N         how many seconds to wait for the run to save and exit (default: 600)
  --force             kill the run if it is still going after that
  --output-dir DIR    where to write; a gs:// folder on a TPU with several workers
  --speed             measure the TPU's speed
  --zone ZONE         the TPU's zone (default: \$CLOUDSDK_COMPUTE_ZONE)
  --project PROJECT   the TPU's project (default: gcloud's)
  --dry-run           print the commands and run none
  --help              show this text"

zone=$CLOUDSDK_COMPUTE_ZONE project='' dry_run=false
spot=false queued=false runtime='' create_flags=() autocheckpoint=false
copies=() hf_token=false packages=() requirements=() variables=() secrets=()
slice='' check=true retries=20 delete=false log_lines=20 timeout=600 force=false output_dir='' speed=false

# A script's opening comment is its help.
show_help() {
  sed -n '2,/^$/s/^# \{0,1\}//p' "$0"
  printf '\nOptions:\n%s\n' "$1"
}

set_option() {
  local option=$1 value=$2
  case $option in
    --spot) spot=true ;;
    --queued) queued=true ;;
    --runtime) runtime=$value ;;
    --create-flag) create_flags+=("$value") ;;
    --autocheckpoint-enabled) autocheckpoint=true ;;
    --copy) copies+=("$value") ;;
    --hf-token) hf_token=true ;;
    --pip) packages+=("$value") ;;
    --requirements) requirements+=("$value") ;;
    --env) variables+=("$value") ;;
    --secret) secrets+=("$value") ;;
    --tpu) slice=$value ;;
    --no-check) check=false ;;
    --retries) retries=$value ;;
    --delete) delete=true ;;
    --lines) log_lines=$value ;;
    --timeout) timeout=$value ;;
    --force) force=true ;;
    --output-dir) output_dir=$value ;;
    --speed) speed=true ;;
    --zone) zone=$value ;;
    --project) project=$value ;;
    --dry-run) dry_run=true ;;
  esac
}

# add_operand WORD OPTION_BEFORE_IT, for parse_arguments. A stray word may be a secret, so no message repeats it.
add_operand() {
  local named=${#expected[@]} is_stray=false
  [[ ${expected[named - 1]} != ... ]] || named=$((named - 1))
  if ((${#operands[@]} < named)); then
    [[ $1 != hf_* || -e $1 ]] || is_stray=true
  elif [[ ! $1 =~ ^[[:lower:]][[:alnum:]_.]*=[^=] && $1 != *.*= ]]; then # Not an override.
    is_stray=true
  fi
  if $is_stray; then
    [[ $2 != --hf-token ]] || refuse "--hf-token takes no value. Set HF_TOKEN, or run 'hf auth login'."
    [[ $2 != --secret ]] || refuse "--secret takes a name and never the value. Export it, or write --secret NAME=FILE."
  fi
  if ((${#operands[@]} >= named)) && [[ ${operands[named - 1]} == *.py ]]; then
    refuse "there is a stray word after the driver. A driver's arguments follow --."
  fi
  operands+=("$1")
}

# parse_arguments 'OPERAND... [...]' 'option|option' "$@"
# Sets the options' variables, `given` (the options as --option[=value]), `name`, and `operands` (all but NAME).
parse_arguments() {
  local expected accepted argument option='' previous value
  read -ra expected <<<"$1"
  accepted=$(grep -E -e "^  --(${2:+$2|}zone|project|dry-run|help) " <<<"$all_options")
  shift 2

  operands=() given=()
  while (($#)); do
    previous=$option
    argument=$1 option=${1%%=*} value=''
    shift
    case $argument in
      -h | --help) show_help "$accepted" && exit 0 ;;
      --) operands+=("$@") && break ;;
      -*) ;;
      *)
        add_operand "$argument" "$previous"
        continue
        ;;
    esac
    case $accepted in
      *"  $option  "*) [[ $argument == "$option" ]] || refuse "$option takes no value." ;;
      *"  $option "*)
        if [[ $argument == *=* ]]; then
          value=${argument#*=}
        elif (($#)) && [[ $1 != -* || $option == --create-flag ]]; then
          value=$1 && shift
        fi
        [[ $value ]] || refuse "$option needs a value."
        ;;
      *) refuse "there is no option $option. See --help." ;;
    esac
    if [[ $accepted == *"  $option N "* && ($value == *[!0-9]* || $value == 0?*) ]]; then
      refuse "$option needs a whole number, not '$value'."
    fi
    set_option "$option" "$value"
    given+=("$option${value:+=$value}")
  done

  local next=${expected[${#operands[@]}]} last=${expected[${#expected[@]} - 1]}
  [[ -z $next || $next == ... ]] || refuse "$next is missing. See --help."
  if [[ $last != ... ]] && ((${#operands[@]} > ${#expected[@]})); then
    refuse "did not expect '${operands[${#expected[@]}]}'. See --help."
  fi
  if [[ ${expected[0]} == NAME ]]; then
    name=${operands[0]} operands=("${operands[@]:1}")
    [[ $name =~ ^[[:lower:]][[:lower:][:digit:]-]*$ ]] ||
      refuse "'$name' cannot name a TPU. Use lower-case letters, digits and hyphens."
  fi
  [[ $zone ]] || refuse "give the TPU's zone with --zone, or set CLOUDSDK_COMPUTE_ZONE."

  if $dry_run; then
    exec 3>&1 # Commands are printed here, so that they show even where their output would be captured.
  elif ! command -v gcloud >/dev/null; then
    refuse "gcloud is not on the PATH. Install the Google Cloud CLI, then run 'gcloud auth login'."
  fi
}

# Commands

# Prints one line that a shell reads back as exactly these words.
quote() {
  local word line='' mark="'" escaped_mark="'\"'\"'"
  for word; do
    case ${word//$'\n'/ } in
      *[[:cntrl:]]*) word=$(printf %q "$word") ;; # A terminal would obey them.
      '' | *[![:alnum:]_./:=,@+-]*) word=$mark${word//$mark/$escaped_mark}$mark ;;
    esac
    line+=${line:+ }$word
  done
  printf '%s\n' "$line"
}

run() {
  if $dry_run; then quote "$@" >&3; else "$@"; fi
}

report() { $dry_run || say "$@"; }

track='' # gcloud's release track, such as alpha.
tpus() { run gcloud ${track:+"$track"} compute tpus "$@" --zone="$zone" ${project:+"--project=$project"}; }

# gcloud sets none of these, and so would wait for a dead worker for hours.
ssh_options=(-oConnectTimeout=20 -oServerAliveInterval=15 -oServerAliveCountMax=4)

on_workers() { tpus tpu-vm ssh "$name" --worker=all "${ssh_options[@]/#/--ssh-flag=}" --command="$1"; }

transfer() { tpus tpu-vm scp "$@" "${ssh_options[@]/#/--scp-flag=}"; }

# copy_to_workers DESTINATION FILE...
copy_to_workers() { transfer "${@:2}" "$name:$remote_root/$1" --worker=all; }

# Runs a function of worker.sh on every worker at once.
worker() {
  local status=0
  on_workers "$(quote bash "$remote_root/worker.sh" "$@")" || status=$?
  if ((status == 127)); then
    say "$name is not set up. Run setup.sh first."
    return 2
  fi
  return $status
}

# State

# ask_workers FUNCTION: prints the workers' answers in order. gcloud's chatter is shown only on failure.
ask_workers() {
  local output status=0
  output=$(worker "$1" 2>&1) || status=$?
  ((status == 0)) || { printf '%s\n' "$output" >&2 && return $status; }
  sed -n '/^worker [^ ]*: /p' <<<"$output" | sort -k2n
}

# Prints a line for each worker, such as "worker 0: running".
run_states() { ask_workers state; }

# `list`, not `describe`: a failed `describe` could mean no TPU or no network.
listed_state() {
  tpus "$1" list --format="value(name.basename(),$2)" | awk -v name="$name" '$1 == name { print $2 }'
}
vm_state() { listed_state tpu-vm state; }
queue_state() { listed_state queued-resources state.state; }

# The state of the TPU, else that of the queued request for it, else ABSENT.
tpu_state() {
  local state
  state=$(vm_state) || return
  [[ $state ]] || state=$(queue_state) || return
  echo "${state:-ABSENT}"
}

# Waits for a state that the TPU will not leave by itself, and prints it.
settled_state() {
  local state previous=''
  while state=$(tpu_state); do
    case $state in
      READY | STOPPED | PREEMPTED | TERMINATED | UNKNOWN | SUSPENDED | FAILED | ABSENT) echo "$state" && return ;;
    esac
    [[ $state == "$previous" ]] || say "$name is $state. Waiting."
    previous=$state
    sleep $poll_seconds
  done
  return 1
}
