# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154  # It reads the options of common.sh, and the scripts read its variables.
# What the user sends to the workers: the checkout, a config or driver, files, packages, variables and secrets.

# shellcheck source=versions.sh
source "$scripts/lib/versions.sh"
checkout_files=(pyproject.toml README.md LICENSE "$lock_file" jaxrl tpu)

is_inside_working_directory() { [[ $1 != /* && /$1/ != */../* ]]; }

is_driver() { [[ $1 == *.py ]]; }

# check_program CONFIG|DRIVER [ARGUMENT...]
check_program() {
  local override
  if is_driver "$1"; then
    [[ -f $1 ]] || refuse "there is no driver $1."
    return
  fi
  [[ -f $1 ]] || refuse "there is no config file $1."
  for override in "${@:2}"; do
    [[ $override == ?*=* ]] || refuse "'$override' is not an override. Write key=value, and quote a value with spaces."
  done
}

# check_readable LABEL PATH: refuses what tar would fail on, as it follows links.
check_readable() {
  local file problem walk=(find -L "$2" -name __pycache__ -prune -o)
  while IFS= read -r -d '' file; do
    [[ -e $file ]] ||
      refuse "$1: ${file#./} is a symlink to $(readlink "$file"), which leads to no file. Mend the link, or delete it."
    [[ -r $file ]] || refuse "$1: you may not read ${file#./}. Change its permissions, or move it away."
  done < <("${walk[@]}" -print0 2>/dev/null)
  problem=$("${walk[@]}" -print 2>&1 >/dev/null) ||
    refuse "$1 cannot be copied: ${problem%%$'\n'*} Delete any symlink that leads back to itself or its folder."
}

# check_paths OPTION PATH...
check_paths() {
  local path
  for path in "${@:2}"; do
    [[ -e $path || -L $path ]] || refuse "$1 $path: there is no such file or folder."
    is_inside_working_directory "$path" ||
      refuse "$1 $path: give a relative path inside the working directory, as in your config. A symlink will do."
    check_readable "$1 $path" "./${path#./}"
  done
}

# Exports each secret, and leaves only their names in `secrets`.
# No message repeats an argument, which may be the secret itself, typed there by mistake.
read_secrets() {
  local secret variable names=()
  for secret in "${secrets[@]}"; do
    variable=${secret%%=*}
    [[ $variable =~ ^[[:upper:]][[:upper:][:digit:]_]*$ ]] ||
      refuse "--secret takes a variable's name in capitals, such as JUDGE_KEY, and never the value."
    if [[ $secret == *=* ]]; then
      [[ -r ${secret#*=} && ! -d ${secret#*=} ]] ||
        refuse "--secret $variable: what follows = is not a file. Give a file that holds the value, never the value."
      # Without the line end, which may be Windows's.
      export "$variable=$(sed $'s/\r$//' <"${secret#*=}")"
    elif [[ $variable == WANDB_API_KEY && -z $WANDB_API_KEY ]]; then
      read_wandb_key
    fi
    [[ ${!variable} ]] || refuse "a --secret has no value. Export its variable, or write --secret NAME=FILE."
    names+=("$variable")
  done
  secrets=("${names[@]}")
}

# Exports the key that `wandb login` saved, for the server that the workers will use.
read_wandb_key() {
  local variable host=${WANDB_BASE_URL:-api.wandb.ai}
  for variable in "${variables[@]}"; do
    [[ $variable != WANDB_BASE_URL=* ]] || host=${variable#*=}
  done
  host=${host#*://}
  WANDB_API_KEY=$(awk -v host="${host%%/*}" '{
    for (i = 1; i <= NF; i++) {
      if (last == "machine") machine = $i
      if (last == "password" && machine == host) { print $i; exit }
      if ($i == "default" && last != "login") machine = ""
      last = $i
    }
  }' "${NETRC:-$HOME/.netrc}" 2>/dev/null) || true
  [[ $WANDB_API_KEY ]] || refuse "--secret WANDB_API_KEY found no key. Set WANDB_API_KEY, or run 'wandb login'."
  export WANDB_API_KEY
}

read_hf_token() {
  local saved=${HF_TOKEN_PATH:-${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}/token}
  [[ $HF_TOKEN || -s $saved ]] || refuse "--hf-token found no token. Set HF_TOKEN, or run 'hf auth login'."
  export HF_TOKEN=${HF_TOKEN:-$(cat "$saved")}
}

# Checks setup.sh's options. Secrets go to the environment, since command lines show in process lists and in logs.
read_inputs() {
  local variable
  check_paths --copy "${copies[@]}"
  check_paths --requirements "${requirements[@]}"
  for variable in "${variables[@]}"; do
    [[ $variable =~ ^[[:alpha:]_][[:alnum:]_]*= ]] ||
      refuse "--env takes NAME=VALUE. To send the value that a variable has here, use --secret NAME."
  done
  read_secrets
  if $hf_token; then read_hf_token; fi
}

# Tar follows links, since their targets are not on the workers. This keeps macOS's ._ files out.
export COPYFILE_DISABLE=1
tar_options=(-h --exclude=__pycache__)
