//! The parameter store behind a [`VarBuilder`].

mod fine_tuning;
mod hints;
mod shapes;

pub use fine_tuning::{SettingEffect, Transfer};
pub use hints::{frozen, with_initial_values, with_shared_init};
pub use shapes::list_shapes;

pub(crate) use hints::as_channels_last_kernel;

use crate::{init, ops};
use candle_core::{DType, Device, Result, Shape, Tensor, Var, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use detr_core::Seed;
use detr_kernels::runtime::lock;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

/// The largest parameter, so that a typing error in a recipe cannot exhaust the memory.
const MAX_ELEMENT_COUNT: usize = 1 << 30;

/// A model's parameters and buffers by name, created when its layers request them.
///
/// A parameter takes its loaded value if that has the requested shape. Otherwise its initial value
/// depends only on the seed and its name, so two models that differ in one part agree in the others.
#[derive(Clone)]
#[doc(alias = "VarMap", alias = "state_dict")]
pub struct Params {
    seed: Seed,
    device: Device,
    store: Arc<Mutex<Store>>,
}

#[derive(Default)]
struct Store {
    /// Loaded values that no layer has requested yet.
    loaded: BTreeMap<String, Tensor>,
    /// The names in `loaded` whose convolution kernels are in PyTorch's layout.
    channels_first_names: BTreeSet<String>,
    created: BTreeMap<String, Tensor>,
    is_trainable: Option<Box<NameFilter>>,
    report: LoadReport,
}

type NameFilter = dyn Fn(&str) -> bool + Send;

/// The differences between the loaded values and the model's parameters, as PyTorch's
/// `load_state_dict` reports them.
#[derive(Clone, Debug, Default)]
pub struct LoadReport {
    /// Parameters without a loaded value.
    pub missing: Vec<String>,
    /// Parameters whose loaded value has another shape: the name, that value, and the expected shape.
    pub mismatched: Vec<(String, Tensor, Shape)>,
    /// Loaded values that no layer requested.
    pub unexpected: Vec<String>,
}

impl Params {
    /// Creates an empty store.
    pub fn new(seed: Seed, device: &Device) -> Self {
        Self { seed, device: device.clone(), store: Arc::default() }
    }

    /// Loads initial values. Check [`Params::get_load_report`] after building the model.
    pub fn with_values(self, values: impl IntoIterator<Item = (String, Tensor)>) -> Self {
        lock(&self.store).loaded.extend(values);
        self
    }

    /// Like [`Params::with_values`], for tensors in PyTorch's layouts. A kernel that a
    /// [`Conv2d`](crate::Conv2d) of this crate requests is permuted to channels-last. Every other
    /// tensor, such as the kernel of a [`candle_nn::Conv2d`], is loaded unchanged.
    pub fn with_pytorch_values(self, values: BTreeMap<String, Tensor>) -> Self {
        lock(&self.store).channels_first_names.extend(values.keys().cloned());
        self.with_values(values)
    }

    /// Freezes each parameter for whose name `is_trainable` returns false.
    pub fn with_trainable_filter(
        self,
        is_trainable: impl Fn(&str) -> bool + Send + 'static,
    ) -> Self {
        lock(&self.store).is_trainable = Some(Box::new(is_trainable));
        self
    }

    /// Returns the builder from which layers request their parameters.
    pub fn builder(&self) -> VarBuilder<'static> {
        VarBuilder::from_backend(Box::new(self.clone()), DType::F32, self.device.clone())
    }

    /// The device of the parameters.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Returns every parameter and buffer, frozen ones included. The tensors are detached, but
    /// share their storage with the model, so later training steps change them.
    #[doc(alias = "state_dict")]
    pub fn values(&self) -> BTreeMap<String, Tensor> {
        let store = lock(&self.store);
        store.created.iter().map(|(name, value)| (name.clone(), value.detach())).collect()
    }

    /// Returns the parameters that an optimiser should update, sorted by name. Batch norm's running
    /// statistics are not among them.
    #[doc(alias = "named_parameters")]
    pub fn trainable(&self) -> Vec<(String, Tensor)> {
        self.list_variables(|name| !is_buffer(name))
    }

    /// Runs `work`, and then restores the running statistics that its forward passes updated.
    pub fn preserve_buffers<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        let save = |(_, buffer): (_, Tensor)| Ok((buffer.detach().copy()?, buffer));
        let buffers = self.list_variables(is_buffer).into_iter();
        let saved = buffers.map(save).collect::<Result<Vec<_>>>()?;
        let result = work();
        saved.iter().try_for_each(|(value, buffer)| Var::from_tensor(buffer)?.set(value))?;
        Ok(result)
    }

    /// Returns the differences between the loaded values and the parameters requested so far.
    pub fn get_load_report(&self) -> LoadReport {
        let store = lock(&self.store);
        LoadReport { unexpected: store.loaded.keys().cloned().collect(), ..store.report.clone() }
    }

    fn list_variables(&self, filter: impl Fn(&str) -> bool) -> Vec<(String, Tensor)> {
        let store = lock(&self.store);
        let variables =
            store.created.iter().filter(|(name, value)| value.is_variable() && filter(name));
        variables.map(|(name, value)| (name.clone(), value.clone())).collect()
    }
}

/// Whether `name` is a running statistic, which candle's batch norm updates in place.
fn is_buffer(name: &str) -> bool {
    name.ends_with("running_mean") || name.ends_with("running_var")
}

fn check_shape(name: &str, shape: &Shape) -> Result<()> {
    let count = shape.dims().iter().try_fold(1usize, |count, &dim| count.checked_mul(dim));
    if !count.is_some_and(|count| (1..=MAX_ELEMENT_COUNT).contains(&count)) {
        bail!("the parameter `{name}` must have 1 to 2^30 elements, got the shape {shape:?}");
    }
    Ok(())
}

impl Store {
    /// Removes and returns the loaded value of `name` if it has this `shape`, and otherwise adds
    /// the name to the report.
    fn take_loaded(&mut self, name: &str, shape: &Shape) -> Result<Option<Tensor>> {
        let Some(mut value) = self.loaded.remove(name) else {
            self.report.missing.push(name.into());
            return Ok(None);
        };
        if self.channels_first_names.remove(name) && hints::is_channels_last() && value.rank() == 4
        {
            value = ops::to_channels_last(&value)?;
        }
        if value.shape() != shape {
            self.report.mismatched.push((name.into(), value, shape.clone()));
            return Ok(None);
        }
        Ok(Some(value))
    }
}

impl SimpleBackend for Params {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let mut store = lock(&self.store);
        if let Some(shared) = store.created.get(name) {
            if shared.shape() != &shape {
                bail!("`{name}` was requested with the shapes {:?} and {shape:?}", shared.shape());
            }
            return Ok(shared.clone());
        }
        check_shape(name, &shape)?;
        let value = match store.take_loaded(name, &shape)? {
            Some(loaded) => loaded.to_device(device)?,
            None => {
                let seed = self.seed.named(&hints::take_seed_name().unwrap_or_else(|| name.into()));
                let values = hints::take_initial_values()
                    .unwrap_or_else(|| init::sample_values(init, &shape, seed));
                let length = values.len();
                Tensor::from_vec(values, length, device)?.reshape(shape)?
            }
        };
        let value = value.to_dtype(dtype)?.contiguous()?.detach();
        let is_trainable = !hints::is_frozen()
            && store.is_trainable.as_ref().is_none_or(|is_trainable| is_trainable(name));
        let value = if is_trainable { Var::from_tensor(&value)?.into_inner() } else { value };
        store.created.insert(name.into(), value.clone());
        Ok(value)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        bail!("`{name}` must be requested with its shape and initialiser: use `get_with_hints`")
    }

    fn contains_tensor(&self, name: &str) -> bool {
        let store = lock(&self.store);
        store.created.contains_key(name) || store.loaded.contains_key(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use candle_nn::ModuleT;

    #[test]
    fn batch_norm_statistics_are_saved_but_not_trainable() -> Result<()> {
        let params = Params::new(Seed(0), &Device::Cpu);
        let norm = candle_nn::batch_norm(1, 1e-5, params.builder())?;
        let trainable: Vec<_> = params.trainable().into_iter().map(|(name, _)| name).collect();
        assert_eq!(trainable, ["bias", "weight"]);

        let x = Tensor::new(&[[4f32], [6.0]], &Device::Cpu)?;
        let get_mean = || params.values()["running_mean"].to_vec1::<f32>();
        params.preserve_buffers(|| norm.forward_t(&x, true))??;
        assert_eq!(get_mean()?, [0.0]);
        norm.forward_t(&x, true)?;
        assert_eq!(get_mean()?, [0.5]);
        Ok(())
    }
}
