//! Renames tensors by a table of prefixes, in either direction.

use super::Tensors;
use crate::error::Result;
use crate::weights::pytorch;
use detr_nn::ops;

/// Pairs of an external and an internal prefix of dotted names, in which `*` stands for any one
/// segment. The first pair that matches applies, so alternative external names come last.
pub struct NameTable(pub &'static [(&'static str, &'static str)]);

impl NameTable {
    /// Returns `tensors` with internal names and channels-last kernels.
    pub fn import_tensors(&self, tensors: Tensors) -> Result<Tensors> {
        let convert = |(name, tensor): (String, candle_core::Tensor)| {
            let renamed = self
                .0
                .iter()
                .find_map(|(external, internal)| replace_prefix(&name, external, internal));
            let tensor = if tensor.rank() == 4 { ops::to_channels_last(&tensor)? } else { tensor };
            Ok((renamed.unwrap_or(name), tensor))
        };
        tensors.into_iter().map(convert).collect()
    }

    /// The inverse of [`NameTable::import_tensors`].
    pub fn export_tensors(&self, tensors: Tensors) -> Result<Tensors> {
        let convert = |(name, tensor): (String, _)| {
            let renamed = self
                .0
                .iter()
                .find_map(|(external, internal)| replace_prefix(&name, internal, external));
            let tensor = pytorch::export_tensor(&name, &tensor)?;
            Ok((renamed.unwrap_or(name), tensor))
        };
        tensors.into_iter().map(convert).collect()
    }
}

/// Returns `name` with the prefix `pattern` replaced, if it has that prefix. The segments that the
/// pattern's wildcards match fill those of `replacement`, in order.
pub fn replace_prefix(name: &str, pattern: &str, replacement: &str) -> Option<String> {
    let (mut segments, mut replaced) = (name.split('.'), replacement.to_owned());
    for expected in pattern.split('.') {
        match segments.next()? {
            segment if expected == "*" => replaced = replaced.replacen('*', segment, 1),
            segment if segment == expected => {}
            _ => return None,
        }
    }
    Some(segments.fold(replaced, |name, segment| format!("{name}.{segment}")))
}

/// Removes the tensors whose names start with `prefix`, and returns them without it.
pub fn take_module(tensors: &mut Tensors, prefix: &str) -> Tensors {
    let module = tensors.extract_if(.., |name, _| name.starts_with(prefix));
    module.map(|(name, tensor)| (name[prefix.len()..].into(), tensor)).collect()
}

/// The inverse of [`take_module`].
pub fn insert_module(tensors: &mut Tensors, prefix: &str, module: Tensors) {
    tensors.extend(module.into_iter().map(|(name, tensor)| (format!("{prefix}{name}"), tensor)));
}
