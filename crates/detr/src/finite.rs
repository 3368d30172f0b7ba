//! Detection of NaN and infinities in weights and outputs.

use crate::error::{Error, Result};
use candle_core::{DType, Tensor};
use detr_core::format_truncated_list;
use detr_nn::runtime::download;
use rayon::prelude::*;
use std::collections::BTreeMap;

/// Returns [`Error::NonFinite`] with the names of the tensors that contain NaN or an infinity.
pub fn check_finite(tensors: &BTreeMap<String, Tensor>) -> Result<()> {
    let flags = compute_finite_flags(&tensors.values().collect::<Vec<_>>())?;
    let names = tensors.keys().zip(flags).filter(|(_, is_finite)| !is_finite);
    match format_truncated_list(names.map(|(name, _)| name), 4) {
        names if names.is_empty() => Ok(()),
        names => Err(Error::NonFinite(format!("the values of {names} are"))),
    }
}

/// Whether each tensor's sum is finite, which also excludes values near the limit of f32. Only the
/// sums leave the device.
pub(crate) fn compute_finite_flags(tensors: &[&Tensor]) -> Result<Vec<bool>> {
    if tensors.is_empty() {
        return Ok(Vec::new());
    }
    let compute_sum = |tensor: &&Tensor| tensor.detach().to_dtype(DType::F32)?.sum_all();
    let sums = match tensors[0].device().is_cpu() {
        true => tensors.par_iter().map(compute_sum).collect::<Result<Vec<_>, _>>()?,
        false => tensors.iter().map(compute_sum).collect::<Result<Vec<_>, _>>()?,
    };
    Ok(download(&sums.iter().collect::<Vec<_>>())?.into_iter().map(f32::is_finite).collect())
}
