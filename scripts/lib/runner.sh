# Sourced after common.sh. Sets up vllm and vllm-ascend so that their Python classes run on a CPU.

RUNNER_CONDA=(python=3.11 "pytorch=2.13.0=cpu_generic*" pip)
# These pin different builds of torch, so they come without dependencies; requirements.txt holds those that matter.
RUNNER_PACKAGES=(vllm==0.35.0 vllm-ascend==0.35.0rc1 xgrammar==0.2.9 compressed-tensors==0.20.1)
RUNNER_REQUIREMENTS=$ROOT/tests/runner/requirements.txt
RUNNER_PYTHON=$CACHE/runner/bin/python

install_runner() {
  need micromamba "to install PyTorch for the vLLM runner"
  micromamba create -q -y -p "$1" -c conda-forge "${RUNNER_CONDA[@]}"
  "$1/bin/python" -m pip install -q --root-user-action ignore --no-compile -r "$RUNNER_REQUIREMENTS"
  "$1/bin/python" -m pip install -q --root-user-action ignore --no-compile --no-deps "${RUNNER_PACKAGES[@]}"
}

# runner_environment: installs the environment of $RUNNER_PYTHON, and keeps it offline and on loopback.
# Call it after `build_extension`, which puts our package on the path.
runner_environment() {
  [[ $(uname -m) == x86_64 ]] || fail "the vLLM runner environment needs x86-64"
  install_once runner "${RUNNER_CONDA[*]} ${RUNNER_PACKAGES[*]} $(cksum <"$RUNNER_REQUIREMENTS")" install_runner
  export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$ROOT/tests/runner
  export VLLM_PLUGINS=ascend,ascend_model,ascend_sfa VLLM_CACHE_ROOT=$CACHE/runner/vllm-cache
  export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_OFFLINE=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
  export TORCH_DEVICE_BACKEND_AUTOLOAD=0 OMP_NUM_THREADS=1
}
