//! GEMM with a fused epilogue, through cuBLASLt.

use crate::gpu::ALIGNMENT;
use crate::gpu::driver::{Math, Matmul, run_first_working};
use candle_core::cuda::cudarc::cublaslt::result::{self as api, CublasError};
use candle_core::cuda::cudarc::cublaslt::sys;
use candle_core::cuda::cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use candle_core::{DType, Error, Result, bail};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::mem::MaybeUninit;
use std::sync::Arc;
use sys::cublasLtMatmulDescAttributes_t as Attribute;
use sys::cudaDataType_t::{CUDA_R_16BF, CUDA_R_32F};

type CublasResult<T> = std::result::Result<T, CublasError>;

/// What cuBLASLt's documentation recommends for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;
/// The plans are dropped when there are this many.
const MAX_PLAN_COUNT: usize = 1 << 14;
/// How many of the heuristic's algorithms a plan keeps.
const MAX_ALGORITHM_COUNT: usize = 2;

/// The device addresses of a call's operands.
pub struct Addresses {
    pub a: u64,
    pub b: u64,
    pub c: Option<u64>,
    pub bias: Option<u64>,
    pub d: u64,
}

pub struct CublasLt {
    handle: sys::cublasLtHandle_t,
    stream: Arc<CudaStream>,
    workspace: CudaSlice<u8>,
    plans: HashMap<PlanKey, Plan>,
}

// SAFETY: the handle and the descriptors may move between threads while one thread uses them.
unsafe impl Send for CublasLt {}

/// Random image sizes bring a new row count at every step. Similar counts share a plan, so that the
/// heuristic runs rarely.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PlanKey {
    rounded_call: Matmul,
    output_dtype: DType,
    has_bias: bool,
}

struct Plan {
    descriptor: Descriptor,
    algorithms: Vec<sys::cublasLtMatmulAlgo_t>,
}

struct Descriptor(sys::cublasLtMatmulDesc_t);
struct Layout(sys::cublasLtMatrixLayout_t);
struct Preference(sys::cublasLtMatmulPreference_t);

impl CublasLt {
    /// The handle lives as long as the process.
    pub fn new(stream: Arc<CudaStream>) -> Result<Self> {
        let workspace = stream.alloc_zeros(WORKSPACE_BYTES)?;
        let handle = api::create_handle().map_err(Error::wrap)?;
        Ok(Self { handle, stream, workspace, plans: HashMap::new() })
    }

    /// # Safety
    /// The operands have the sizes and dtypes of `call`, and are aligned to [`ALIGNMENT`].
    pub unsafe fn run_matmul(
        &mut self,
        call: &Matmul,
        output_dtype: DType,
        addresses: &Addresses,
    ) -> Result<()> {
        // The row count is k in a weight gradient, and otherwise n. It is never a leading dimension.
        let rounded_call = match call.transposes_b {
            true => Matmul { k: round_count(call.k), ..*call },
            false => Matmul { n: round_count(call.n), ..*call },
        };
        let key = PlanKey { rounded_call, output_dtype, has_bias: addresses.bias.is_some() };
        // SAFETY: the caller's contract.
        let mut outcome = unsafe { self.run_plan(key, call, addresses) };
        if !matches!(outcome, Ok(true)) {
            // The plan's algorithms may suit only the row count that they were chosen for.
            self.plans.remove(&key);
            // SAFETY: as above.
            outcome = unsafe { self.run_plan(key, call, addresses) };
        }
        match outcome {
            Ok(true) => Ok(()),
            Ok(false) => bail!("cuBLASLt has no algorithm for {call:?}"),
            Err(error) => bail!("cuBLASLt failed on {call:?}: {error:?}"),
        }
    }

    /// # Safety
    /// As for [`CublasLt::run_matmul`].
    unsafe fn run_plan(
        &mut self,
        key: PlanKey,
        call: &Matmul,
        addresses: &Addresses,
    ) -> CublasResult<bool> {
        let input_dtype = if call.math == Math::Bf16 { DType::BF16 } else { DType::F32 };
        let a = Layout::new(input_dtype, [call.m, call.k], call.transposes_a)?;
        let b = Layout::new(input_dtype, [call.k, call.n], call.transposes_b)?;
        let d = Layout::new(key.output_dtype, [call.m, call.n], false)?;
        if self.plans.len() >= MAX_PLAN_COUNT {
            self.plans.clear();
        }
        let Plan { descriptor, algorithms } = match self.plans.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(Plan::new(self.handle, call, [&a, &b, &d], addresses.bias)?)
            }
        };
        descriptor.set_bias(addresses.bias)?;
        // With a beta of zero, C is not read.
        let (alpha, beta, c) =
            (1f32, f32::from(addresses.c.is_some()), addresses.c.unwrap_or(addresses.d));
        let (workspace, _guard) = self.workspace.device_ptr(&self.stream);
        run_first_working(algorithms, |algorithm| {
            // SAFETY: the caller's contract. alpha and beta are read on the host during the call,
            // and one stream orders all uses of the workspace.
            #[rustfmt::skip]
            let outcome = unsafe {
                api::matmul(
                    self.handle, descriptor.0, (&raw const alpha).cast(), (&raw const beta).cast(),
                    addresses.a as _, a.0, addresses.b as _, b.0, c as _, d.0, addresses.d as _, d.0,
                    algorithm, workspace as _, WORKSPACE_BYTES, self.stream.cu_stream().cast(),
                )
            };
            outcome
        })
    }
}

/// Rounds up to four significant bits.
fn round_count(count: usize) -> usize {
    count.next_multiple_of(1 << count.max(1).ilog2().saturating_sub(3))
}

impl Plan {
    fn new(
        handle: sys::cublasLtHandle_t,
        call: &Matmul,
        [a, b, d]: [&Layout; 3],
        bias: Option<u64>,
    ) -> CublasResult<Self> {
        let (descriptor, preference) = (Descriptor::new(call, bias)?, Preference::new()?);
        let (mut results, mut count) = ([const { MaybeUninit::zeroed() }; MAX_ALGORITHM_COUNT], 0);
        // SAFETY: the descriptors are live, and the library fills the `count` results that are read.
        #[rustfmt::skip]
        let results = unsafe {
            sys::cublasLtMatmulAlgoGetHeuristic(
                handle, descriptor.0, a.0, b.0, d.0, d.0, preference.0,
                MAX_ALGORITHM_COUNT as _, results.as_mut_ptr().cast(), &raw mut count,
            ).result()?;
            results[..count as usize].assume_init_ref()
        };
        let get_algorithm = |result: &sys::cublasLtMatmulHeuristicResult_t| {
            result.state.result().ok().map(|()| result.algo)
        };
        Ok(Self { descriptor, algorithms: results.iter().filter_map(get_algorithm).collect() })
    }
}

impl Descriptor {
    fn new(call: &Matmul, bias: Option<u64>) -> CublasResult<Self> {
        use sys::cublasComputeType_t::{CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_FAST_TF32};
        use sys::cublasLtEpilogue_t::*;
        let compute_type =
            if call.math == Math::Tf32 { CUBLAS_COMPUTE_32F_FAST_TF32 } else { CUBLAS_COMPUTE_32F };
        let epilogue = match (bias, call.has_relu) {
            (None, false) => CUBLASLT_EPILOGUE_DEFAULT,
            (None, true) => CUBLASLT_EPILOGUE_RELU,
            (Some(_), false) => CUBLASLT_EPILOGUE_BIAS,
            (Some(_), true) => CUBLASLT_EPILOGUE_RELU_BIAS,
        };
        let descriptor = Self(api::create_matmul_desc(compute_type, CUDA_R_32F)?);
        // CUBLAS_OP_N is 0, and CUBLAS_OP_T is 1.
        descriptor
            .set_attribute(Attribute::CUBLASLT_MATMUL_DESC_TRANSA, i32::from(call.transposes_a))?;
        descriptor
            .set_attribute(Attribute::CUBLASLT_MATMUL_DESC_TRANSB, i32::from(call.transposes_b))?;
        descriptor.set_attribute(Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue as u32)?;
        descriptor.set_bias(bias).map(|()| descriptor)
    }

    fn set_bias(&self, bias: Option<u64>) -> CublasResult<()> {
        bias.map_or(Ok(()), |address| {
            self.set_attribute(Attribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER, address)
        })
    }

    fn set_attribute<T>(&self, attribute: Attribute, value: T) -> CublasResult<()> {
        // SAFETY: the descriptor is live, and the library refuses a value of the wrong size.
        unsafe {
            api::set_matmul_desc_attribute(
                self.0,
                attribute,
                (&raw const value).cast(),
                size_of::<T>(),
            )
        }
    }
}

impl Layout {
    /// A dense matrix that is `[rows, columns]` after any transposition.
    fn new(dtype: DType, [rows, columns]: [usize; 2], is_transposed: bool) -> CublasResult<Self> {
        let (rows, columns) = if is_transposed { (columns, rows) } else { (rows, columns) };
        let dtype = if dtype == DType::BF16 { CUDA_R_16BF } else { CUDA_R_32F };
        api::create_matrix_layout(dtype, rows as u64, columns as u64, rows as i64).map(Self)
    }
}

impl Preference {
    fn new() -> CublasResult<Self> {
        use sys::cublasLtMatmulPreferenceAttributes_t::*;
        let preference = Self(api::create_matmul_pref()?);
        preference
            .set_attribute(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES as u64)?;
        // Split-K sums its parts in f32, also for a bf16 output.
        let scheme = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        preference.set_attribute(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, scheme as u32)?;
        for attribute in [
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ] {
            preference.set_attribute(attribute, ALIGNMENT as u32)?;
        }
        Ok(preference)
    }

    fn set_attribute<T>(
        &self,
        attribute: sys::cublasLtMatmulPreferenceAttributes_t,
        value: T,
    ) -> CublasResult<()> {
        // SAFETY: the preference is live, and the library refuses a value of the wrong size.
        unsafe {
            api::set_matmul_pref_attribute(
                self.0,
                attribute,
                (&raw const value).cast(),
                size_of::<T>(),
            )
        }
    }
}

destroy_on_drop! {
    Descriptor => api::destroy_matmul_desc,
    Layout => api::destroy_matrix_layout,
    Preference => api::destroy_matmul_pref,
}
