# shellcheck shell=bash
# Sourced by the other scripts: installs what is missing, and says so first.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

# PROFILE=dev builds quicker and runs slower. `built` is where that profile's files land.
profile=${PROFILE:-release}
built=$(realpath -m "${CARGO_TARGET_DIR:-target}/${profile/#dev/debug}")
# shellcheck disable=SC2034
version=$(sed -n '0,/^version/s/^version = "\(.*\)"/\1/p' Cargo.toml)

say() { printf '== %s\n' "$*" >&2; }

# need DEBIAN_PACKAGE...
need() {
    local package missing=() as_root=()
    if ! command -v apt-get >/dev/null; then
        say "This is not Debian or Ubuntu, so nothing is installed. It needs the equivalents of: $*"
        say "For OpenCL on Fedora: ocl-icd-devel pocl. On Arch: ocl-icd opencl-headers pocl."
        return
    fi
    for package; do
        [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "Installing with apt-get: ${missing[*]}"
    ((EUID == 0)) || as_root=(sudo)
    # Scripts may run side by side, and apt-get fails if another is at work.
    flock --close /var/lib/apt "${as_root[@]}" apt-get update -qq >&2
    flock --close /var/lib/apt "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# need_driver ARGUMENTS_FOR_CARGO...: builds the command, and installs PoCL if that finds no device.
need_driver() {
    # PoCL offers one device unless told otherwise. Other drivers ignore this.
    export POCL_DEVICES=${POCL_DEVICES:-pthread pthread}
    command -v cc >/dev/null || need build-essential
    cargo build --profile "$profile" "$@"
    if ! "$built/clferry" devices >/dev/null 2>&1; then
        say "No OpenCL device was found. PoCL gives two on the CPU."
        need ocl-icd-libopencl1 pocl-opencl-icd
    fi
}

# What the feature `mpi` builds with, and leave to run more ranks than cores, as root too.
need_mpi() {
    command -v "${MPICC:-mpicc}" >/dev/null || need libopenmpi-dev openmpi-bin
    need libclang-dev
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
}

# Tools and drivers that Debian lacks go here, once.
cache=${CLFERRY_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/clferry}

# need_conda FOLDER CONDA_FORGE_PACKAGE...: installs these in that folder of the cache.
need_conda() {
    [[ ! -e $cache/$1/complete ]] || return 0
    command -v micromamba >/dev/null || { say "micromamba is not on the PATH." && exit 1; }
    say "Installing with micromamba in $cache/$1: ${*:2}"
    micromamba create --yes --quiet --prefix "$cache/$1" --channel conda-forge "${@:2}"
    touch "$cache/$1/complete"
}

# need_python PYPI_PACKAGE...: enters a virtual environment under target/ that has these packages.
need_python() {
    need python3-venv
    export VIRTUAL_ENV=${built%/*}/python PIP_DISABLE_PIP_VERSION_CHECK=1
    [[ -x $VIRTUAL_ENV/bin/pip ]] || python3 -m venv "$VIRTUAL_ENV"
    PATH=$VIRTUAL_ENV/bin:$PATH
    pip install --quiet "$@"
}
