//! Copies between the host and the GPU. They go through pinned memory, because a copy from
//! pageable memory makes the host wait for the stream.

use super::Gpu;
use crate::runtime::lock;
use bytemuck::Pod;
use candle_core::{DType, Result, Shape, Tensor, WithDType, bail};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};

const MIN_BUFFER_BYTES: usize = 1 << 12;
/// Beyond this total, the host waits for a buffer instead of pinning another one.
const MAX_PINNED_BYTES: usize = 1 << 30;

/// Reusable pinned buffers. Each queued copy gets the next sequence number, and a synchronisation
/// completes all numbers that were given out before it began.
#[derive(Default)]
pub struct StagingPool {
    /// Each with the sequence number of its last copy.
    buffers: Mutex<Vec<(u64, &'static mut [u8])>>,
    pinned_bytes: AtomicUsize,
    last_queued: AtomicU64,
    last_completed: AtomicU64,
}

/// A buffer on loan from the pool.
struct StagingBuffer {
    gpu: Gpu,
    memory: &'static mut [u8],
    length: usize,
    sequence_number: u64,
}

/// A copy to the host that may not have finished.
pub struct Download(StagingBuffer);

impl StagingPool {
    fn take_buffer(&self, capacity: usize) -> Option<&'static mut [u8]> {
        let (mut buffers, last_completed) = (lock(&self.buffers), self.last_completed.load(SeqCst));
        let index = buffers.iter().position(|(sequence_number, memory)| {
            memory.len() == capacity && *sequence_number <= last_completed
        })?;
        Some(buffers.swap_remove(index).1)
    }
}

impl StagingBuffer {
    fn new(gpu: &Gpu, length: usize) -> Result<Self> {
        let (pool, capacity) =
            (&gpu.context.staging, length.max(MIN_BUFFER_BYTES).next_power_of_two());
        let mut memory = pool.take_buffer(capacity);
        if memory.is_none() && pool.pinned_bytes.load(Relaxed) + capacity > MAX_PINNED_BYTES {
            gpu.synchronise()?;
            memory = pool.take_buffer(capacity);
        }
        let allocate = || {
            pool.pinned_bytes.fetch_add(capacity, Relaxed);
            gpu.driver.allocate_pinned(capacity)
        };
        let memory = memory.map_or_else(allocate, Ok)?;
        Ok(Self { gpu: gpu.clone(), memory, length, sequence_number: 0 })
    }

    /// A buffer that holds the concatenation of `parts`, for an upload.
    fn from_parts(gpu: &Gpu, parts: &[&[u8]]) -> Result<Self> {
        let (buffer, mut offset) = (Self::new(gpu, parts.iter().map(|part| part.len()).sum())?, 0);
        for part in parts {
            buffer.memory[offset..][..part.len()].copy_from_slice(part);
            offset += part.len();
        }
        gpu.context.counters.uploaded_bytes.fetch_add(buffer.length, Relaxed);
        Ok(buffer)
    }

    /// Calls `queue`, and keeps the buffer from reuse until its copies have finished.
    fn queue_copies(&mut self, queue: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        let outcome = queue(&mut self.memory[..self.length]);
        self.sequence_number = self.gpu.context.staging.last_queued.fetch_add(1, SeqCst) + 1;
        outcome
    }
}

impl Drop for StagingBuffer {
    fn drop(&mut self) {
        let entry = (self.sequence_number, std::mem::take(&mut self.memory));
        lock(&self.gpu.context.staging.buffers).push(entry);
    }
}

impl Download {
    /// Returns the values. It waits for the GPU unless the host has done so since the copy was queued.
    pub fn read_values(self) -> Result<Vec<f32>> {
        let StagingBuffer { gpu, memory, length, sequence_number } = &self.0;
        if *sequence_number > gpu.context.staging.last_completed.load(SeqCst) {
            gpu.synchronise()?;
        }
        Ok(bytemuck::cast_slice(&memory[..*length]).to_vec())
    }
}

impl Gpu {
    fn synchronise(&self) -> Result<()> {
        let last_queued = self.context.staging.last_queued.load(SeqCst);
        self.context.counters.synchronisations.fetch_add(1, Relaxed);
        self.driver.synchronise()?;
        self.context.staging.last_completed.fetch_max(last_queued, SeqCst);
        Ok(())
    }

    /// Queues a copy of `values`, and returns at once.
    pub fn upload<T: WithDType + Pod>(
        &self,
        values: &[T],
        shape: impl Into<Shape>,
    ) -> Result<Tensor> {
        let tensor = self.allocate(shape, T::DTYPE)?;
        self.upload_into(&tensor, &[bytemuck::cast_slice(values)]).map(|()| tensor)
    }

    /// Uploads an array of a kernel's structs.
    pub(super) fn upload_words(&self, words: &[u64]) -> Result<Tensor> {
        self.upload::<i64>(bytemuck::cast_slice(words), words.len())
    }

    /// Queues a copy of the concatenation of `parts`, which must be as long as `destination`.
    pub fn upload_into(&self, destination: &Tensor, parts: &[&[u8]]) -> Result<()> {
        let mut buffer = StagingBuffer::from_parts(self, parts)?;
        if buffer.length != destination.elem_count() * destination.dtype().size_in_bytes() {
            bail!("size mismatch: {} bytes for the tensor {destination:?}", buffer.length);
        }
        buffer.queue_copies(|bytes| self.driver.queue_upload(bytes, destination))
    }

    /// Copies the concatenation of `parts` while the GPU carries on with its queued work.
    pub(super) fn upload_concurrently(&self, parts: &[&[u8]]) -> Result<Tensor> {
        let buffer = StagingBuffer::from_parts(self, parts)?;
        self.driver.upload_concurrently(&buffer.memory[..buffer.length])
    }

    /// Queues a copy of the concatenation of `tensors`, as f32.
    pub fn start_download(&self, tensors: &[&Tensor]) -> Result<Download> {
        let value_count: usize = tensors.iter().map(|tensor| tensor.elem_count()).sum();
        let mut buffer = StagingBuffer::new(self, value_count * size_of::<f32>())?;
        buffer.queue_copies(|mut bytes| {
            tensors.iter().filter(|tensor| tensor.elem_count() > 0).try_for_each(|tensor| {
                let source = tensor.detach().to_dtype(DType::F32)?.contiguous()?;
                let destination = bytes.split_off_mut(..source.elem_count() * size_of::<f32>());
                self.driver.queue_download(&source, destination.unwrap_or_default())
            })
        })?;
        Ok(Download(buffer))
    }
}
