//! Options for a parameter request. A [`VarBuilder`] passes only a name, a shape and an initialiser
//! to its backend, so these go through thread-local variables.

use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use std::cell::Cell;

thread_local! {
    static IS_FROZEN: Cell<bool> = const { Cell::new(false) };
    static IS_CHANNELS_LAST: Cell<bool> = const { Cell::new(false) };
    static SEED_NAME: Cell<Option<String>> = const { Cell::new(None) };
    static INITIAL_VALUES: Cell<Option<Vec<f32>>> = const { Cell::new(None) };
}

pub fn is_frozen() -> bool {
    IS_FROZEN.get()
}

pub fn is_channels_last() -> bool {
    IS_CHANNELS_LAST.get()
}

pub fn take_seed_name() -> Option<String> {
    SEED_NAME.take()
}

/// Runs `request`, which requests one parameter, and seeds its initialiser with `seed_name` in
/// place of the parameter's name. Parameters with the same `seed_name` start equal, as those of a
/// deep-copied PyTorch module do.
pub fn with_shared_init(
    seed_name: String,
    request: impl FnOnce() -> Result<Tensor>,
) -> Result<Tensor> {
    SEED_NAME.set(Some(seed_name));
    let value = request();
    SEED_NAME.set(None);
    value
}

pub fn take_initial_values() -> Option<Vec<f32>> {
    INITIAL_VALUES.take()
}

/// Runs `request`, which requests one parameter, and initialises that with the row-major `values`
/// in place of its initialiser. A loaded value still takes precedence.
pub fn with_initial_values(
    values: Vec<f32>,
    request: impl FnOnce() -> Result<Tensor>,
) -> Result<Tensor> {
    INITIAL_VALUES.set(Some(values));
    let value = request();
    INITIAL_VALUES.set(None);
    value
}

/// Runs `request`, which requests a kernel of the shape `[outputs, height, width, inputs]`.
pub fn as_channels_last_kernel(request: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    IS_CHANNELS_LAST.set(true);
    let value = request();
    IS_CHANNELS_LAST.set(false);
    value
}

/// Returns a builder whose parameters are saved and loaded, but get no gradient, as with PyTorch's
/// `requires_grad_(False)`. Build a whole model with it for inference.
pub fn frozen(vb: VarBuilder<'_>) -> VarBuilder<'_> {
    let (prefix, dtype, device) = (vb.prefix(), vb.dtype(), vb.device().clone());
    let root = VarBuilder::from_backend(Box::new(Frozen(vb.root())), dtype, device);
    if prefix.is_empty() { root } else { root.pp(prefix) }
}

struct Frozen<'a>(VarBuilder<'a>);

impl SimpleBackend for Frozen<'_> {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        _: &Device,
    ) -> Result<Tensor> {
        let was_frozen = IS_FROZEN.replace(true);
        let value = self.0.get_with_hints_dtype(shape, name, init, dtype);
        IS_FROZEN.set(was_frozen);
        Ok(value?.detach())
    }

    fn get_unchecked(&self, name: &str, dtype: DType, _: &Device) -> Result<Tensor> {
        Ok(self.0.get_unchecked_dtype(name, dtype)?.detach())
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.contains_tensor(name)
    }
}
