//! Channels-last convolution through cuDNN, with a bounded cache of plans.

use crate::gpu::driver::{Convolution, Direction, Math, run_first_working};
use candle_core::cuda::cudarc::cudnn::{CudnnError, result as api, sys};
use candle_core::cuda::cudarc::driver::{CudaStream, DevicePtr};
use candle_core::{Error, Result};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::Arc;
use sys::cudnnDataType_t::{CUDNN_DATA_BFLOAT16, CUDNN_DATA_FLOAT};
use sys::cudnnMathType_t::{
    CUDNN_FMA_MATH, CUDNN_TENSOR_OP_MATH, CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION,
};
use sys::cudnnTensorFormat_t::CUDNN_TENSOR_NHWC;

type CudnnResult<T> = std::result::Result<T, CudnnError>;

/// The plans are dropped when there are this many.
const MAX_PLAN_COUNT: usize = 1 << 10;
/// An algorithm that needs more workspace is skipped.
const MAX_WORKSPACE_BYTES: usize = 1 << 30;
/// More than any direction has.
const MAX_ALGORITHM_COUNT: usize = 16;

/// The device addresses of a call's operands.
pub struct Addresses {
    pub x: u64,
    pub w: u64,
    pub y: u64,
    /// With a bias, the forward pass is `relu(conv + skip + bias)`.
    pub bias: Option<u64>,
    pub skip: Option<u64>,
}

pub struct Cudnn {
    handle: sys::cudnnHandle_t,
    relu: sys::cudnnActivationDescriptor_t,
    stream: Arc<CudaStream>,
    /// By call, and by whether it has an epilogue, which fewer algorithms support.
    plans: HashMap<(Convolution, bool), (Descriptors, Vec<Candidate>)>,
}

// SAFETY: the handle and the descriptors may move between threads while one thread uses them.
unsafe impl Send for Cudnn {}

struct Descriptors {
    x: TensorDescriptor,
    w: FilterDescriptor,
    y: TensorDescriptor,
    bias: TensorDescriptor,
    convolution: ConvolutionDescriptor,
}

struct TensorDescriptor(sys::cudnnTensorDescriptor_t);
struct FilterDescriptor(sys::cudnnFilterDescriptor_t);
struct ConvolutionDescriptor(sys::cudnnConvolutionDescriptor_t);

struct Candidate {
    algorithm: Algorithm,
    math: sys::cudnnMathType_t,
    workspace_bytes: usize,
}

#[derive(Clone, Copy)]
enum Algorithm {
    Forward(sys::cudnnConvolutionFwdAlgo_t),
    InputGradient(sys::cudnnConvolutionBwdDataAlgo_t),
    WeightGradient(sys::cudnnConvolutionBwdFilterAlgo_t),
}

impl Cudnn {
    /// The handle lives as long as the process.
    pub fn new(stream: Arc<CudaStream>) -> Result<Self> {
        let (handle, relu) = (api::create_handle()?, api::create_activation_descriptor()?);
        let mode = sys::cudnnActivationMode_t::CUDNN_ACTIVATION_RELU;
        // SAFETY: the handle and the descriptor are new, and `self` keeps the stream alive.
        unsafe {
            api::set_stream(handle, stream.cu_stream().cast())?;
            api::set_activation_descriptor(
                relu,
                mode,
                sys::cudnnNanPropagation_t::CUDNN_PROPAGATE_NAN,
                0.0,
            )?;
        }
        Ok(Self { handle, relu, stream, plans: HashMap::new() })
    }

    /// Tries the algorithms in cuDNN's ranking. Returns false if each fails or lacks its workspace.
    ///
    /// # Safety
    /// The operands have the shapes and the dtype of `call`.
    pub unsafe fn try_convolution(&mut self, call: &Convolution, addresses: &Addresses) -> bool {
        let Self { handle, relu, stream, plans } = self;
        if plans.len() >= MAX_PLAN_COUNT {
            plans.clear();
        }
        let (descriptors, candidates) = match plans.entry((*call, addresses.bias.is_some())) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let Ok(descriptors) = Descriptors::new(call) else { return false };
                let candidates = descriptors.rank_algorithms(*handle, call).unwrap_or_default();
                entry.insert((descriptors, candidates))
            }
        };
        let outcome = run_first_working(candidates, |candidate| -> Result<()> {
            // SAFETY: cuDNN writes its workspace before it reads it, and the stream frees it after
            // the call. The rest is the caller's contract.
            unsafe {
                let workspace = stream.alloc::<u8>(candidate.workspace_bytes.max(1))?;
                let (workspace, _guard) = workspace.device_ptr(stream);
                Ok(descriptors.run_algorithm((*handle, *relu), candidate, addresses, workspace)?)
            }
        });
        outcome.unwrap_or(false)
    }
}

impl Descriptors {
    fn new(call: &Convolution) -> Result<Self> {
        // cuDNN's tensors have fewer than 2^31 values.
        let to_int = |count: usize| c_int::try_from(count).map_err(Error::wrap);
        let to_ints = |shape: [usize; 4]| {
            to_int(shape.iter().product()).map(|_| shape.map(|count| count as c_int))
        };
        let dtype = if call.math == Math::Bf16 { CUDNN_DATA_BFLOAT16 } else { CUDNN_DATA_FLOAT };
        let describe_tensor = |shape| -> Result<_> {
            let descriptor = TensorDescriptor(api::create_tensor_descriptor()?);
            // SAFETY: the descriptor is new.
            unsafe {
                api::set_tensor4d_descriptor(
                    descriptor.0,
                    CUDNN_TENSOR_NHWC,
                    dtype,
                    to_ints(shape)?,
                )
            }?;
            Ok(descriptor)
        };
        let [x_shape, w_shape, y_shape] = call.shapes;
        let w = FilterDescriptor(api::create_filter_descriptor()?);
        let convolution = ConvolutionDescriptor(api::create_convolution_descriptor()?);
        let [padding, stride, dilation] =
            [to_int(call.padding)?, to_int(call.stride)?, to_int(call.dilation)?];
        let mode = sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
        // SAFETY: the descriptors are new.
        #[rustfmt::skip]
        unsafe {
            api::set_filter4d_descriptor(w.0, dtype, CUDNN_TENSOR_NHWC, to_ints(w_shape)?)?;
            api::set_convolution2d_descriptor(
                convolution.0, padding, padding, stride, stride, dilation, dilation, mode, CUDNN_DATA_FLOAT,
            )?;
        };
        let (x, y) = (describe_tensor(x_shape)?, describe_tensor(y_shape)?);
        Ok(Self { x, w, y, bias: describe_tensor([1, y_shape[1], 1, 1])?, convolution })
    }

    /// Returns the usable algorithms, in the order of cuDNN's heuristic.
    fn rank_algorithms(
        &self,
        handle: sys::cudnnHandle_t,
        call: &Convolution,
    ) -> CudnnResult<Vec<Candidate>> {
        let (x, w, y, convolution) = (self.x.0, self.w.0, self.y.0, self.convolution.0);
        // On f32 tensors, tensor-op math means TF32, and only FMA math forbids it.
        let requested_math =
            if call.math == Math::F32 { CUDNN_FMA_MATH } else { CUDNN_TENSOR_OP_MATH };
        let mut candidates = Vec::new();
        macro_rules! collect_candidates {
            ($variant:ident, $result:ty, $rank:ident, $get_workspace_size:ident, $($descriptor:ident),*) => {{
                let (mut results, mut count) = ([const { MaybeUninit::<$result>::zeroed() }; MAX_ALGORITHM_COUNT], 0);
                api::$rank(handle, $($descriptor,)* MAX_ALGORITHM_COUNT as c_int, &raw mut count, (&raw mut results).cast::<$result>())?;
                for result in results[..count as usize].assume_init_ref().iter().filter(|result| result.status.result().is_ok()) {
                    // Conversion would be to f16, whose range is too small for gradients.
                    let is_fixed = call.math == Math::F32 || result.mathType == CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION;
                    let math = if is_fixed { requested_math } else { result.mathType };
                    api::set_convolution_math_type(convolution, math)?;
                    if let Ok(workspace_bytes @ ..=MAX_WORKSPACE_BYTES) = api::$get_workspace_size(handle, $($descriptor,)* result.algo) {
                        candidates.push(Candidate { algorithm: Algorithm::$variant(result.algo), math, workspace_bytes });
                    }
                }
            }};
        }
        // SAFETY: the descriptors are live, and cuDNN fills the `count` results that are read.
        #[rustfmt::skip]
        unsafe {
            api::set_convolution_math_type(convolution, requested_math)?;
            match call.direction {
                Direction::Forward => collect_candidates!(
                    Forward, sys::cudnnConvolutionFwdAlgoPerf_t, get_convolution_forward_algorithm,
                    get_convolution_forward_workspace_size, x, w, convolution, y
                ),
                Direction::InputGradient => collect_candidates!(
                    InputGradient, sys::cudnnConvolutionBwdDataAlgoPerf_t, get_convolution_backward_data_algorithm,
                    get_convolution_backward_data_workspace_size, w, y, convolution, x
                ),
                Direction::WeightGradient => collect_candidates!(
                    WeightGradient, sys::cudnnConvolutionBwdFilterAlgoPerf_t, get_convolution_backward_filter_algorithm,
                    get_convolution_backward_filter_workspace_size, x, y, convolution, w
                ),
            }
        };
        Ok(candidates)
    }

    /// # Safety
    /// The operands match the descriptors, and `workspace` has the candidate's size.
    #[rustfmt::skip]
    unsafe fn run_algorithm(
        &self,
        (handle, relu): (sys::cudnnHandle_t, sys::cudnnActivationDescriptor_t),
        &Candidate { algorithm, math, workspace_bytes }: &Candidate,
        &Addresses { x, w, y, bias, skip }: &Addresses,
        workspace: u64,
    ) -> CudnnResult<()> {
        // The factors are f32 for bf16 tensors too. With a factor of zero, the addend is not read.
        let factors = [1f32, f32::from(skip.is_some())];
        let [alpha, beta] = factors.each_ref().map(|factor| std::ptr::from_ref(factor).cast());
        let (convolution, workspace) = (self.convolution.0, workspace as _);
        // SAFETY: the caller's contract.
        unsafe {
            api::set_convolution_math_type(convolution, math)?;
            match (algorithm, bias) {
                (Algorithm::Forward(algorithm), Some(bias)) => api::convolution_bias_activation_forward(
                    handle, alpha, self.x.0, x as _, self.w.0, w as _, convolution, algorithm, workspace, workspace_bytes,
                    beta, self.y.0, skip.unwrap_or(y) as _, self.bias.0, bias as _, relu, self.y.0, y as _,
                ),
                (Algorithm::Forward(algorithm), None) => api::convolution_forward(
                    handle, alpha, self.x.0, x as _, self.w.0, w as _, convolution, algorithm, workspace, workspace_bytes,
                    beta, self.y.0, y as _,
                ),
                (Algorithm::InputGradient(algorithm), _) => api::convolution_backward_data(
                    handle, alpha, self.w.0, w as _, self.y.0, y as _, convolution, algorithm, workspace, workspace_bytes,
                    beta, self.x.0, x as _,
                ),
                (Algorithm::WeightGradient(algorithm), _) => api::convolution_backward_filter(
                    handle, alpha, self.x.0, x as _, self.y.0, y as _, convolution, algorithm, workspace, workspace_bytes,
                    beta, self.w.0, w as _,
                ),
            }
        }
    }
}

destroy_on_drop! {
    TensorDescriptor => api::destroy_tensor_descriptor,
    FilterDescriptor => api::destroy_filter_descriptor,
    ConvolutionDescriptor => api::destroy_convolution_descriptor,
}
