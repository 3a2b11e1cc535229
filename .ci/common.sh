# What .ci/run and .ci/release share. They source it.
cd "$(dirname "$0")/.." || exit
checkout=$PWD
scratch=$(mktemp -d)
trap 'jobs -p | xargs -r kill || true; rm -rf "$scratch"' EXIT

step() { printf '\n=== %s (at %s s)\n' "$1" "$SECONDS"; }
# Compiling every module of torch and Transformers takes longer than the installs, and few of them are imported.
install() { pip install --quiet --no-compile "$@"; }
unset PYTHONDONTWRITEBYTECODE # or each process would compile those few again
unset PYTHONPATH              # or the checkout could stand in for an installed package
export PYTEST_ADDOPTS="--durations 20 -rfEs ${PYTEST_ADDOPTS:-}"

# Distributions build Python with profile-guided optimisation, which pyenv does not. Inductor needs the headers.
python=$(command -pv python3 || true)
usable='import ensurepip, os, sys, sysconfig
assert os.path.exists(sysconfig.get_path("include") + "/Python.h")
print(sys.version_info[:2])'
[[ $("$python" -c "$usable" 2>/dev/null) == "$(python3 -c "$usable" 2>&1)" ]] || python=$(command -v python3)

# environment NAME PIP_ARGUMENTS...: activate that virtual environment, and on first use make it with those packages.
environment() {
    local folder=$scratch/environments/$1
    [[ -e $folder/complete ]] || "$python" -m venv --clear "$folder"
    # shellcheck disable=SC1091
    . "$folder/bin/activate"
    [[ ! -e $folder/complete ]] || return 0
    install torch==2.13.0 # first, or another package would ask for the newest build with CUDA
    install "${@:2}"
    touch "$folder/complete"
}

# Build the sdist and from it the wheel, in an environment that holds none of the `dev` extra.
build_packages() {
    environment packages build
    python -m build --outdir "$scratch/dist" "$checkout" >"$scratch/build.log" || { cat "$scratch/build.log"; return 1; }
}

# try_package PACKAGE CHECKER_ARGUMENTS...: install it, and run the README's first command outside the checkout.
try_package() (
    cd "$scratch"
    pip uninstall --quiet --quiet --yes hf-padkit
    install "$1"
    python -c "import hf_padkit; assert not hf_padkit.__file__.startswith('$checkout/hf_padkit')"
    OMP_NUM_THREADS=1 padkit check-consistency distilbert/distilgpt2 "${@:2}"
)
