# Python environments and this clone's extension module. Source it after common.sh.

TORCH_PACKAGES=(torch==2.16.0 'numpy>=2,<3' 'pytest>=8' 'safetensors>=0.5')
# The linters are pinned, since a new release may object to unchanged code.
TOOL_PACKAGES=('maturin>=1.9,<2' mypy==2.5.0 'numpy>=2,<3' ruff==0.17.8)

# make_venv PACKAGE... FOLDER
make_venv() {
  local folder=${!#}
  python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' || fail "python3 must be 3.11 or later"
  python3 -m venv "$folder"
  "$folder/bin/python" -m pip install --quiet --disable-pip-version-check --no-cache-dir --no-compile "${@:1:$#-1}"
}

# venv_once NAME PACKAGE...: clones share $CACHE, so a second caller waits for the first.
venv_once() {
  local name=$1 lock
  shift
  need python3 "for the Python package"
  exec {lock}>"$CACHE/$name.lock"
  flock "$lock"
  install_once "$name" "$(python3 -V) $*" make_venv "$@"
  exec {lock}>&-
}

# Sets PYTHON to an interpreter with torch, numpy, safetensors and pytest.
torch_env() {
  venv_once python-torch "${TORCH_PACKAGES[@]}"
  PYTHON=$CACHE/python-torch/bin/python
}

# Sets TOOLS to a folder with ruff, mypy, maturin and their python. It has no torch, so it installs in seconds.
tools_env() {
  venv_once python-tools "${TOOL_PACKAGES[@]}"
  TOOLS=$CACHE/python-tools/bin
}

# build_extension [release|dev]: builds this clone's wheel, sets WHEEL to it, and puts its contents, entry points
# included, on PYTHONPATH for any Python 3.11+. Call it again after an edit to a Python file too.
build_extension() {
  local profile=${1:-release}
  local folder=${CARGO_TARGET_DIR:-$ROOT/target}/python/$profile
  need cargo "to build the extension module"
  tools_env
  rm -rf "$folder"
  # Always the same interpreter, or PyO3 would be compiled again for each suite's own.
  "$TOOLS/maturin" build --quiet --locked --profile "$profile" --compatibility linux --auditwheel skip \
    --compression-method stored --interpreter "$TOOLS/python" --out "$folder" >&2 || fail "could not build the wheel"
  WHEEL=$(echo "$folder"/*.whl)
  "$TOOLS/python" -m zipfile --extract "$WHEEL" "$folder/site"
  export PYTHONPATH=$folder/site${PYTHONPATH:+:$PYTHONPATH}
}

# Ruff over every Python file, and mypy over the package.
lint_python() {
  tools_env
  "$TOOLS/ruff" check
  "$TOOLS/ruff" format --check
  "$TOOLS/mypy"
}
