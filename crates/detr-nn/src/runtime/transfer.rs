//! Copies between the host and any device.

use bytemuck::Pod;
use candle_core::{DType, Device, Result, Shape, Tensor, WithDType};
use detr_kernels::gpu::{self, Gpu};

/// Like [`Tensor::from_vec`], but the host does not wait for a GPU's queued work.
pub fn upload<T: WithDType + Pod>(
    values: Vec<T>,
    shape: impl Into<Shape>,
    device: &Device,
) -> Result<Tensor> {
    match Gpu::for_device(device)? {
        Some(gpu) if !values.is_empty() => gpu.upload(&values, shape),
        _ => Tensor::from_vec(values, shape.into(), device),
    }
}

/// Returns the values of several tensors, flattened and concatenated, as f32. That waits for all
/// work queued on a GPU.
pub fn download(tensors: &[&Tensor]) -> Result<Vec<f32>> {
    Download::start(tensors)?.read_values()
}

/// A [`download`] that the host reads later.
pub struct Download(State);

enum State {
    Queued(gpu::Download),
    Finished(Vec<f32>),
}

impl Download {
    /// Queues the copies, and returns immediately.
    pub fn start(tensors: &[&Tensor]) -> Result<Self> {
        let device = tensors.first().map_or(&Device::Cpu, |tensor| tensor.device());
        if let Some(gpu) = Gpu::for_device(device)? {
            return Ok(Self(State::Queued(gpu.start_download(tensors)?)));
        }
        let read_tensor =
            |tensor: &&Tensor| tensor.detach().to_dtype(DType::F32)?.flatten_all()?.to_vec1();
        Ok(Self(State::Finished(
            tensors.iter().map(read_tensor).collect::<Result<Vec<Vec<f32>>>>()?.concat(),
        )))
    }

    /// Returns the values. It waits for a GPU only if no later download has done so.
    pub fn read_values(self) -> Result<Vec<f32>> {
        match self.0 {
            State::Queued(download) => download.read_values(),
            State::Finished(values) => Ok(values),
        }
    }
}
