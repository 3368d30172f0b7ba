use super::check_shape;
use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use detr_kernels::runtime::lock;
use std::collections::BTreeMap;
use std::sync::Mutex;

/// Runs `build` with a builder that allocates no parameters, like PyTorch's `meta` device. Returns
/// its result, and the shape of each parameter that it requested.
pub fn list_shapes<T>(build: impl FnOnce(VarBuilder) -> T) -> (T, BTreeMap<String, Shape>) {
    let shapes = Mutex::default();
    let result =
        build(VarBuilder::from_backend(Box::new(ShapeRecorder(&shapes)), DType::F32, Device::Cpu));
    (result, std::mem::take(&mut *lock(&shapes)))
}

struct ShapeRecorder<'a>(&'a Mutex<BTreeMap<String, Shape>>);

impl SimpleBackend for ShapeRecorder<'_> {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        check_shape(name, &shape)?;
        lock(self.0).insert(name.into(), shape.clone());
        Tensor::zeros((), dtype, device)?.broadcast_as(shape)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        bail!("`{name}` must be requested with its shape and initialiser: use `get_with_hints`")
    }

    fn contains_tensor(&self, name: &str) -> bool {
        lock(self.0).contains_key(name)
    }
}
