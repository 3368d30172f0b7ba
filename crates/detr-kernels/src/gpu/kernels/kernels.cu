// All GPU kernels. nvcc compiles this file for the GPU, and emulation.cpp includes it for the host.

#include "attention.cuh"
#include "convolution.cuh"
#include "deformable.cuh"
#include "elementwise.cuh"
#include "input.cuh"
#include "mask_loss.cuh"
#include "norm.cuh"
#include "optimizer.cuh"
#include "resize.cuh"
