# shellcheck shell=bash
# Installs a folder's pinned Python and npm packages. Sourced by scripts/setup.
#
# The packages go into the cache, under a checksum of their pins, and the folder gets a link to
# them: .venv or node_modules. The link exists only while the packages match the pins.

# What conda-forge supplies if the machine's own is missing or too old.
PYTHON_VERSION=3.12.15
NODE_VERSION=22.22.3

find_python() {
    python3 -c 'import ensurepip, sys; assert sys.version_info >= (3, 11); print(sys.executable)' \
        2>/dev/null && return
    say "there is no Python 3.11 or later with pip"
    conda_install python "$PYTHON_VERSION" >&2 && echo "$CACHE/python-$PYTHON_VERSION/bin/python"
}

find_node() {
    has npm && node -e 'const [major, minor] = process.versions.node.split(".").map(Number);
        assert(major > 20 || (major === 20 && minor >= 19)); console.log(process.execPath)' \
        2>/dev/null && return
    say "there is no Node.js 20.19 or later with npm"
    conda_install nodejs "$NODE_VERSION" >&2 && echo "$CACHE/nodejs-$NODE_VERSION/bin/node"
}

# Usage: pip_install PINS PREFIX
pip_install() {
    local python
    python=$(find_python) &&
        "$python" -m venv "$2/.venv" &&
        "$2/.venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-deps -r "$1"
}

# Usage: npm_install PINS PREFIX
npm_install() {
    local node
    node=$(find_node) &&
        cp "$1" "${1%/*}/package.json" "$2" &&
        PATH=${node%/*}:$PATH npm ci --prefix "$2" --ignore-scripts --no-audit --no-fund \
            --loglevel=error &&
        mkdir -p "$2/node_modules/.bin" &&
        ln -s "$node" "$2/node_modules/.bin/node"
}

# Usage: link_packages INSTALLER PINS LINK INTERPRETER
link_packages() {
    local installer=$1 pins=$2 link=$3 interpreter=$4 prefix packages
    prefix=$CACHE/packages-$(sha256sum <"$pins" | head -c 12)
    packages=$prefix/${link##*/}
    # An upgrade of the machine's Python or Node.js can leave the interpreter dangling.
    if [[ ! -e $prefix/finished || ! -x $packages/$interpreter ]]; then
        say "installing the packages of $pins into $prefix"
        rm -rf "$link" "$prefix" && mkdir "$prefix" && "$installer" "$pins" "$prefix" || return
        touch "$prefix/finished"
    fi
    [[ $link -ef $packages ]] || { rm -rf "$link" && ln -s "$packages" "$link"; }
}

# Usage: link_python_packages FOLDER
link_python_packages() {
    link_packages pip_install "$1/requirements.txt" "$1/.venv" bin/python
}

# Usage: link_node_packages FOLDER
link_node_packages() {
    link_packages npm_install "$1/package-lock.json" "$1/node_modules" .bin/node
}
