# Sourced after common.sh. Sets up vllm and vllm-ascend so that they run on a CPU.

RUNNER_CONDA=(python=3.11 "pytorch=2.13.0=cpu_generic*" pip)
# These pin different builds of torch, so they come without dependencies; requirements.txt holds those that matter.
RUNNER_PACKAGES=(vllm==0.35.0 vllm-ascend==0.35.0rc1 xgrammar==0.2.9 compressed-tensors==0.20.1)
RUNNER_REQUIREMENTS=$ROOT/tests/engine/requirements.txt

install_runner() {
  need micromamba "to install PyTorch for the vLLM runner"
  micromamba create -q -y -p "$1" -c conda-forge "${RUNNER_CONDA[@]}"
  "$1/bin/python" -m pip install -q --root-user-action ignore --no-compile -r "$RUNNER_REQUIREMENTS"
  "$1/bin/python" -m pip install -q --root-user-action ignore --no-compile --no-deps "${RUNNER_PACKAGES[@]}"
}

# runner_environment: puts its `python` and `vllm` first on PATH, with the stand-ins, offline and on loopback.
# Call it after `build_extension`, since it changes every later Python.
runner_environment() {
  local lock
  [[ $(uname -m) == x86_64 ]] || fail "the vLLM runner environment needs x86-64"
  exec {lock}>"$CACHE/runner.lock"
  flock "$lock"
  install_once runner "${RUNNER_CONDA[*]} ${RUNNER_PACKAGES[*]} $(cksum <"$RUNNER_REQUIREMENTS")" install_runner
  exec {lock}>&-
  export PATH=$CACHE/runner/bin:$PATH
  export PYTHONPATH=$ROOT/tests/engine/stand_ins${PYTHONPATH:+:$PYTHONPATH}
  export VLLM_PLUGINS=${VLLM_PLUGINS-ascend,ascend_kv_connector,ascend_model,ascend_sfa}
  export VLLM_CACHE_ROOT=$CACHE/runner/vllm-cache
  export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_OFFLINE=1
  # Without an address of its own, vLLM would look for one by connecting to a public host.
  export VLLM_HOST_IP=127.0.0.1 VLLM_LOOPBACK_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
  export TORCH_DEVICE_BACKEND_AUTOLOAD=0 TRITON_INTERPRET=1 OMP_NUM_THREADS=1
  # Without cached bytecode, each start would compile thousands of modules.
  unset PYTHONDONTWRITEBYTECODE
  export PYTHONPYCACHEPREFIX=$CACHE/runner/bytecode
  # A spawned worker would repeat all the imports.
  export VLLM_WORKER_MULTIPROC_METHOD=${VLLM_WORKER_MULTIPROC_METHOD:-fork}
}
