# shellcheck shell=bash
# Installing from apt, rustup and conda-forge. Sourced by scripts/setup.

apt_install() {
    has apt-get || die "install the equivalents of these Debian packages, then try again: $*"
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    if ((EUID != 0)); then
        has sudo || die "run this as root, then try again: apt-get install $*"
        apt=(sudo "${apt[@]}")
    fi
    say "installing $* with apt-get"
    # One unreachable repository fails the update, though the packages may come from another.
    "${apt[@]}" update || say "apt-get update failed; trying with the lists at hand"
    "${apt[@]}" install -y --no-install-recommends "$@" || die "could not install $*"
}

# Only a development package has the unversioned name, and with it the headers that bindgen needs.
has_libclang() {
    local library
    for library in /usr/lib/llvm*/lib/libclang.so /usr/{lib,lib64,local/lib}/libclang.so; do
        [[ -e $library ]] && return
    done
    [[ -n ${LIBCLANG_PATH:-} ]]
}

install_build_tools() {
    has cargo || die "cargo is not on the PATH: install Rust with rustup, then try again"
    local missing=()
    has cc && has c++ && has make || missing+=(build-essential)
    has_libclang || missing+=(libclang-dev)
    has patchelf || missing+=(patchelf)
    if ((${#missing[@]} > 0)); then
        apt_install "${missing[@]}"
    fi
}

install_image_tools() {
    if ! { has umoci && has jq && [[ -e /etc/ssl/certs/ca-certificates.crt ]]; }; then
        apt_install umoci jq ca-certificates
    fi
}

install_linters() {
    has shellcheck || apt_install shellcheck
    if ! { cargo fmt --version && cargo clippy --version; } &>/dev/null; then
        has rustup || die "install rustfmt and clippy, then try again"
        say "installing rustfmt and clippy with rustup"
        rustup component add rustfmt clippy
    fi
}

# Usage: conda_has PACKAGE VERSION
# A package's record is written after its dependencies', so it marks a finished install.
conda_has() {
    compgen -G "$CACHE/$1-$2/conda-meta/$1-$2-*.json" >/dev/null
}

# Usage: conda_install PACKAGE VERSION
# Installs into $CACHE/PACKAGE-VERSION, or says why not and fails.
conda_install() {
    local prefix=$CACHE/$1-$2
    conda_has "$1" "$2" && return
    if ! has micromamba; then
        say "$1 $2 comes prebuilt from conda-forge, but micromamba is not on the PATH"
        return 1
    fi
    say "installing $1 $2 from conda-forge into $prefix"
    rm -rf "$prefix"
    if ! micromamba create --yes --quiet --prefix "$prefix" --override-channels \
        --channel conda-forge "$1==$2"; then
        say "micromamba could not install $1 $2"
        return 1
    fi
}

# An etcd on the PATH will do. Debian's package is not installed, since it would start a service.
install_etcd() {
    has etcd || conda_install etcd "$ETCD_VERSION"
}
