//! Compares the kernels that a device runs with the reference implementations in f64, forward and
//! backward.

mod cases;
mod scenarios;

pub use cases::build_cases;

use crate::gpu::GpuOp;
use crate::graph::backward;
use crate::init;
use crate::runtime::{Precision, disable_gpu_op, is_out_of_memory, with_precision};
use candle_core::{DType, Device, Result, Tensor, Var, bail};
use detr_core::Seed;

/// The largest errors that are attributed to rounding.
pub type Tolerance = RelativeErrors;

type Op = Box<dyn Fn(&[Tensor]) -> Result<Tensor> + Send + Sync>;

/// One differentiable op at one set of shapes.
pub struct Case {
    /// The op and its sizes.
    pub name: String,
    /// The op whose GPU kernels it tests.
    pub gpu_op: GpuOp,
    /// The shapes of the differentiable inputs.
    pub shapes: Vec<Vec<usize>>,
    /// Computes the output from inputs of these shapes.
    pub op: Op,
}

/// Relative L2 errors against the reference implementation.
#[derive(Clone, Copy, Debug)]
pub struct RelativeErrors {
    /// The error of the output.
    pub forward: f64,
    /// The largest error of any input's gradient.
    pub backward: f64,
}

impl RelativeErrors {
    /// Returns the tolerance at `precision`. Reduced precision flips a few ReLUs, each of which
    /// changes a gradient by its whole value, so a kernel's logic is checked at
    /// [`Precision::Exact`].
    pub fn for_precision(precision: Precision) -> Tolerance {
        match precision {
            Precision::Exact => Self { forward: 1e-4, backward: 1e-4 },
            Precision::Tf32 => Self { forward: 5e-3, backward: 0.1 },
            Precision::Bf16 => Self { forward: 2e-2, backward: 0.2 },
        }
    }

    /// Returns whether both errors are within `tolerance`.
    pub fn is_within(&self, tolerance: Tolerance) -> bool {
        self.forward <= tolerance.forward && self.backward <= tolerance.backward
    }
}

impl Case {
    /// Returns seeded f32 inputs on the CPU.
    pub fn generate_inputs(&self) -> Result<Vec<Tensor>> {
        (0..).zip(&self.shapes).map(|(index, shape)| sample_normal(shape, Seed(index))).collect()
    }

    /// Returns the seeded gradient of `output` that [`Case::run`] backpropagates, in f32 on the
    /// CPU.
    pub fn generate_output_gradient(output: &Tensor) -> Result<Tensor> {
        sample_normal(output.dims(), Seed(u64::MAX))
    }

    /// Runs both passes on `device` in `dtype`. Returns the output, followed by each input's
    /// gradient.
    pub fn run(&self, device: &Device, dtype: DType) -> Result<Vec<Tensor>> {
        let convert = |x: &Tensor| x.to_dtype(dtype)?.to_device(device);
        let create_variable = |x| Ok(Var::from_tensor(&convert(x)?)?.into_inner());
        let inputs = self.generate_inputs()?;
        let inputs = inputs.iter().map(create_variable).collect::<Result<Vec<_>>>()?;
        let output = (self.op)(&inputs)?;
        let output_gradient = convert(&Self::generate_output_gradient(&output)?)?;
        let gradients = backward(&(&output * output_gradient)?.sum_all()?)?;
        let mut results = vec![output];
        for (index, input) in inputs.iter().enumerate() {
            let Some(gradient) = gradients.get(input) else {
                bail!("{}: input {index} has no gradient", self.name)
            };
            results.push(gradient.clone());
        }
        Ok(results)
    }

    /// Runs the op on `device`, with and without autograd, and returns its errors.
    pub fn compare(&self, device: &Device) -> Result<RelativeErrors> {
        let actual = self.run(device, DType::F32)?;
        let expected = self.run(&Device::Cpu, DType::F64)?;
        let inputs = self.generate_inputs()?.into_iter().map(|x| x.to_device(device));
        let untracked_output = (self.op)(&inputs.collect::<Result<Vec<_>>>()?)?;
        let outputs = [&actual[0], &untracked_output];
        Ok(RelativeErrors {
            forward: compute_max_error(outputs.map(|output| (output, &expected[0])))?,
            backward: compute_max_error(actual.iter().zip(&expected).skip(1))?,
        })
    }
}

/// The result of one comparison with the reference implementation.
#[derive(Clone, Debug)]
pub struct Comparison {
    /// The op and its sizes.
    pub name: String,
    /// The op whose GPU kernels it tests.
    pub gpu_op: GpuOp,
    /// The errors, or the message of a failed call.
    pub errors: std::result::Result<RelativeErrors, String>,
    /// Whether the errors are within the precision's tolerance.
    pub is_ok: bool,
}

/// Compares the ops that `is_selected` accepts with their reference implementations.
pub fn compare_ops(
    device: &Device,
    precision: Precision,
    is_selected: impl Fn(GpuOp) -> bool,
) -> Vec<Comparison> {
    compare_cases(&build_cases(), device, precision, is_selected)
}

/// Like [`compare_ops`], for `cases` that are already built.
fn compare_cases(
    cases: &[Case],
    device: &Device,
    precision: Precision,
    is_selected: impl Fn(GpuOp) -> bool,
) -> Vec<Comparison> {
    let compare = |gpu_op, name: &str, run: &dyn Fn() -> Result<RelativeErrors>| {
        let errors = is_selected(gpu_op).then(|| with_precision(precision, run))?;
        let is_ok = errors
            .as_ref()
            .is_ok_and(|errors| errors.is_within(RelativeErrors::for_precision(precision)));
        let errors = errors.map_err(|error| error.to_string());
        Some(Comparison { name: name.into(), gpu_op, errors, is_ok })
    };
    let case_results =
        cases.iter().filter_map(|case| compare(case.gpu_op, &case.name, &|| case.compare(device)));
    let scenario_results = scenarios::SCENARIOS.into_iter().filter_map(|(gpu_op, name, run)| {
        compare(gpu_op, name, &|| scenarios::compare_scenario(run, device))
    });
    case_results.chain(scenario_results).collect()
}

/// Checks every op at each of `precisions`, disables those that fail, and returns them.
///
/// # Errors
///
/// If the reference implementation of a disabled op fails on this device too, or memory runs out.
pub fn disable_faulty_ops(device: &Device, precisions: &[Precision]) -> Result<Vec<GpuOp>> {
    let cases = build_cases();
    let mut faulty_ops = Vec::new();
    for op in GpuOp::ALL {
        let find_failure = || {
            let compare =
                |&precision| compare_cases(&cases, device, precision, |other| other == op);
            precisions.iter().flat_map(compare).find(|comparison| !comparison.is_ok)
        };
        let Some(failure) = find_failure() else { continue };
        // Other processes may have filled the GPU, which is no evidence against the kernels.
        if let Some(message) = failure.errors.err().filter(is_out_of_memory) {
            bail!("could not check `{}`: {message}", failure.name);
        }
        disable_gpu_op(device, op)?;
        if let Some(Comparison { name, errors, .. }) = find_failure() {
            bail!(
                "`{name}` fails with its GPU kernels and with its reference implementation ({errors:?}); use `--device cpu`"
            );
        }
        faulty_ops.push(op);
    }
    Ok(faulty_ops)
}

/// Returns seeded standard normal f32 values of `shape` on the CPU, like PyTorch's `randn`.
pub fn sample_normal(shape: &[usize], seed: Seed) -> Result<Tensor> {
    Tensor::from_vec(init::sample_values(init::NORMAL, &shape.into(), seed), shape, &Device::Cpu)
}

/// Returns `‖actual - expected‖ / ‖expected‖` in the L2 norm, or infinity if that is NaN.
pub fn compute_relative_error(actual: &Tensor, expected: &Tensor) -> Result<f64> {
    let to_f64 = |x: &Tensor| x.detach().to_device(&Device::Cpu)?.to_dtype(DType::F64);
    let compute_norm = |x: &Tensor| x.sqr()?.sum_all()?.sqrt()?.to_scalar::<f64>();
    let (actual, expected) = (to_f64(actual)?, to_f64(expected)?);
    let error = compute_norm(&(actual - &expected)?)? / compute_norm(&expected)?.max(1e-30);
    Ok(if error.is_nan() { f64::INFINITY } else { error })
}

/// Returns the largest relative error among `pairs` of `(actual, expected)`.
fn compute_max_error<'a>(pairs: impl IntoIterator<Item = (&'a Tensor, &'a Tensor)>) -> Result<f64> {
    let mut errors =
        pairs.into_iter().map(|(actual, expected)| compute_relative_error(actual, expected));
    errors.try_fold(0.0, |max_error, error| Ok(error?.max(max_error)))
}
