# shellcheck shell=bash
# Finds or installs what a script needs, such as a Rust for another platform. Scripts source this file,
# and each keeps its tools in a directory of its own name under ~/.cache/picache.

readonly rust_version=1.94.0
toolchain=$(realpath "${BASH_SOURCE[0]}")
readonly toolchain
readonly script=${0##*/}
readonly tools=${XDG_CACHE_HOME:-$HOME/.cache}/picache/$script

# Options that optimise the library a little and keep its assertions. They reuse the dependencies that
# the tests have built.
# shellcheck disable=SC2034 # The scripts that source this file use it.
readonly faster_library=(--config=profile.dev.package.{picache,iced-x86}.opt-level=1)

fail() {
    echo "scripts/$script: $*" >&2
    exit 1
}

have() {
    command -v "$1" >/dev/null
}

# named_target DEFAULT ARGUMENT...: prints the --target among cargo's arguments, or else the default.
named_target() {
    local target=$1 previous='' argument
    for argument in "${@:2}"; do
        [[ $argument == -- ]] && break
        [[ $previous == --target ]] && target=$argument
        [[ $argument == --target=* ]] && target=${argument#--target=}
        previous=$argument
    done
    echo "$target"
}

apt_install() {
    have apt-get || fail "needs what Debian packages as $*"
    local apt=(apt-get)
    ((EUID == 0)) || apt=(sudo apt-get)
    echo "scripts/$script: installing $* with ${apt[*]}" >&2
    # Scripts may run side by side, and apt does not wait its turn.
    flock "$toolchain" "${apt[@]}" update --quiet >&2
    flock "$toolchain" "${apt[@]}" install --quiet --yes --no-install-recommends "$@" >&2
}

conda_install() {
    local verb=create installer
    [[ -d $tools/conda-meta ]] && verb=install
    for installer in micromamba mamba conda; do
        have "$installer" || continue
        echo "scripts/$script: installing $* in $tools" >&2
        "$installer" "$verb" --yes --quiet --prefix "$tools" --override-channels \
            --channel conda-forge "$@" >&2 || fail "$installer could not install $*"
        return
    done
    fail "needs $*: install micromamba, mamba or conda, and this script fetches that from conda-forge"
}

# has_target RUSTC TARGET
has_target() {
    local libraries
    libraries=$("$1" --print target-libdir --target "$2" 2>/dev/null) &&
        compgen -G "$libraries/libstd-*" >/dev/null
}

# Whether the user's own Rust has the target, or rustup can add it.
own_rust_serves() {
    [[ -z ${PICACHE_OLDEST_RUST:-} ]] || return
    has_target rustc "$1" && return
    ! has_target "$tools/bin/rustc" "$1" && have rustup && rustup target add "$1" >&2 &&
        has_target rustc "$1"
}

use_conda_rust() {
    export PATH=$tools/bin:$PATH
    # Two toolchains that share a directory rebuild each other's build scripts and macros.
    local directory=${CARGO_TARGET_DIR:-$(dirname "$(cargo locate-project --workspace --message-format plain)")/target}
    export CARGO_TARGET_DIR=$directory/oldest-rust
}

# Puts on the PATH a Rust that has the target's standard library.
find_rust() {
    own_rust_serves "$1" && return
    has_target "$tools/bin/rustc" "$1" || conda_install "rust=$rust_version" "rust-std-$1=$rust_version"
    use_conda_rust
}

# The same for a target whose standard library conda-forge lacks. Cargo then builds it.
find_rust_or_source() {
    own_rust_serves "$1" && return
    [[ -d $tools/lib/rustlib/src ]] || conda_install "rust=$rust_version" "rust-src=$rust_version"
    use_conda_rust
    export RUSTC_BOOTSTRAP=1 CARGO_UNSTABLE_BUILD_STD=std,panic_unwind
}
