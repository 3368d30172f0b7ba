# shellcheck shell=bash
# Source this to build and run the feature `cuda` on a machine that has no CUDA toolkit, or no GPU.
# It needs micromamba, and installs about 3 GB from conda-forge into the user's cache once.

# The first GPU and its driver decide. Without one, the target is Hopper with CUDA 13.
capability=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | sed -n '1s/^\([0-9]*\)\.\([0-9]\)$/\1\2/p') || true
driver_version=$(nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\.[0-9]*\).*/\1/p') || true
export CUDA_COMPUTE_CAP=${CUDA_COMPUTE_CAP:-${capability:-90}}
# The driver compiles candle's PTX, so the toolkit must not be newer than it is.
case ${driver_version:-13.0} in
12.[0-6] | 12.[89]) cuda_version=$driver_version ;;
12.7) cuda_version=12.6 ;;
[0-9].* | 1[01].*)
    echo "the NVIDIA driver supports CUDA $driver_version, but 12.0 or later is needed" >&2
    return 1
    ;;
*) cuda_version=13.0 ;;
esac

toolkit=${XDG_CACHE_HOME:-$HOME/.cache}/detr-cuda-$cuda_version
if [ ! -d "$toolkit/libraries" ]; then
    micromamba create --yes --quiet --channel conda-forge --prefix "$toolkit" \
        "cuda-version=$cuda_version" cuda-nvcc cuda-cudart-dev cuda-driver-dev cuda-nvrtc-dev \
        libcublas-dev libcurand-dev 'cudnn>=9' nccl || return
    # All of lib/ would give the linker conda's C++ runtime in place of the system's.
    mkdir -p "$toolkit/libraries"
    ln -sf "$toolkit"/lib/lib{cublas,cudart,cudnn,curand,nccl,nvrtc}*.so* "$toolkit/libraries/"
fi

export CUDA_HOME=$toolkit/targets/x86_64-linux
export CUDA_PATH=$CUDA_HOME
export CUDNN_LIB=$toolkit/lib
export NVCC=$toolkit/bin/nvcc
NVCC_CCBIN=$(command -v g++)
export NVCC_CCBIN
export PATH=$PATH:$toolkit/bin
export LIBRARY_PATH=$CUDA_HOME/lib:$CUDA_HOME/lib/stubs:$toolkit/libraries${LIBRARY_PATH:+:$LIBRARY_PATH}
export CUDARC_CUDA_VERSION=${cuda_version%.*}0${cuda_version#*.}0
# The binary then finds the libraries in any shell.
case ${RUSTFLAGS:-} in
*"$toolkit/lib"*) ;;
*) export RUSTFLAGS="${RUSTFLAGS:+$RUSTFLAGS }-C link-arg=-Wl,-rpath,$toolkit/lib" ;;
esac
unset capability driver_version cuda_version toolkit
