# Sourced by the scripts here.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Where this run keeps its programs and logs. Scripts that it calls inherit the place.
PGBASE_CI_DIR=$(realpath -m "${PGBASE_CI_DIR:-${CARGO_TARGET_DIR:-target}/ci}")
export PGBASE_CI_DIR

fail() {
    printf '%s: %s\n' "$0" "$*" >&2
    exit 1
}

# Runs a command under a heading, and notes its time for the summary.
step() {
    printf '\n==> %s\n' "$*"
    mkdir -p "$PGBASE_CI_DIR"
    # In a subshell, so that the time of a background job that ends meanwhile is not counted.
    (
        TIMEFORMAT="%0R %0U %0S ${*//%/%%}"
        { time "$@" 2>&3 3>&-; } 3>&2 2>>"$PGBASE_CI_DIR/times"
    )
}

# Gives the checks one target directory and the same flags, so that they compile a dependency once.
# Commands that read the workspace's profile must also pass "${unoptimized[@]}".
share_builds() {
    export CARGO_TARGET_DIR=$PGBASE_CI_DIR/build CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=false
    # A package that the profile names can only be overridden by name.
    mapfile -t unoptimized < <(sed -n 's/^\(.*\.opt-level\) = .*/--config=profile.dev.package.\1=0/p' Cargo.toml)
}

# Prints what a jq filter makes of each crate that is released.
each_published() {
    cargo metadata --locked --no-deps --format-version 1 |
        jq -er ".packages[] | select(.publish != [] and .name != \"pgbase-testkit\") | $1"
}

# Puts a cargo subcommand of exactly this version on PATH, and builds it if need be.
install_cargo_tool() {
    local name=$1 version=$2
    PATH=$PGBASE_CI_DIR/tools/bin:$PATH
    [[ $("$name" --version 2>/dev/null) != "$name $version" ]] || return 0
    CARGO_TARGET_DIR=$PGBASE_CI_DIR/tools/build CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=false \
        cargo install --locked --debug --root "$PGBASE_CI_DIR/tools" "$name@$version"
}
