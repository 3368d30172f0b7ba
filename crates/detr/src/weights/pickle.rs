//! Files of `torch.save`, in its zip format or its legacy format. The pickle is only parsed into a tree
//! of names and values: nothing that it names is imported or called.

use candle_core::pickle::{Object, Stack};
use candle_core::{DType, Device, Tensor};
use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, Cursor, Read};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const ZIP_MAGIC: &[u8] = b"PK\x03\x04";
/// The pickled magic number of the legacy format.
const LEGACY_MAGIC: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.";

/// The contents of a checkpoint of the authors' code.
pub struct Checkpoint {
    pub tensors: BTreeMap<String, Tensor>,
    /// The command-line arguments of its training, which the released files lack.
    pub arguments: HashMap<String, Object>,
}

pub fn is_checkpoint(bytes: &[u8]) -> bool {
    bytes.starts_with(ZIP_MAGIC) || bytes.starts_with(LEGACY_MAGIC)
}

/// Reads a state dict, by itself or under the key `model`.
pub fn read_checkpoint(bytes: &[u8]) -> Result<Checkpoint> {
    let Some(mut rest) = bytes.strip_prefix(LEGACY_MAGIC) else {
        let mut archive = zip::ZipArchive::new(Cursor::new(bytes))?;
        let first = archive.by_index(0)?.name()?.into_owned();
        let directory = first.split('/').next().unwrap_or_default();
        let mut read_entry = |name: &str| -> Result<Vec<u8>> {
            let (entry, mut contents) =
                (archive.by_name(&format!("{directory}/{name}"))?, Vec::new());
            // torch does not compress, so no entry is longer than the file.
            entry.take(bytes.len() as u64).read_to_end(&mut contents)?;
            Ok(contents)
        };
        let root = unpickle(&mut &read_entry("data.pkl")?[..])?;
        return build_checkpoint(root, |key| read_entry(&format!("data/{key}")));
    };
    // A version and a description of the machine come first, and the storages' order last.
    let [_, _, root, order] = [(); 4].map(|()| unpickle(&mut rest));
    let (root, Object::List(order)) = (root?, order?) else {
        return Err("it lists no storages".into());
    };
    let (mut dtypes, mut storages) = (HashMap::new(), HashMap::new());
    collect_dtypes(&root, &mut dtypes);
    for key in order.into_iter().filter_map(|key| key.unicode().ok()) {
        let count = rest.split_off(..8).ok_or("it is truncated")?;
        let element_size =
            dtypes.get(&key).ok_or("it has a tensor of an unknown type")?.size_in_bytes();
        let length =
            usize::try_from(u64::from_le_bytes(count.try_into()?))?.saturating_mul(element_size);
        storages.insert(key, rest.split_off(..length).ok_or("it is truncated")?);
    }
    build_checkpoint(root, |key| Ok(storages.get(key).ok_or("it lacks a storage")?.to_vec()))
}

fn unpickle(bytes: &mut impl BufRead) -> Result<Object> {
    let mut stack = Stack::empty();
    stack.read_loop(bytes)?;
    Ok(stack.finalize()?)
}

fn to_map(object: Object) -> HashMap<String, Object> {
    let entries = object.dict().unwrap_or_default().into_iter();
    entries.filter_map(|(key, value)| Some((key.unicode().ok()?, value))).collect()
}

fn build_checkpoint(
    root: Object,
    mut read_storage: impl FnMut(&str) -> Result<Vec<u8>>,
) -> Result<Checkpoint> {
    let mut root = to_map(root);
    let arguments = match root.remove("args") {
        Some(Object::Build { args, .. }) => to_map(*args),
        _ => HashMap::new(),
    };
    let mut tensors = BTreeMap::new();
    for (name, value) in root.remove("model").map_or(root, to_map) {
        let Some(View { key, dtype, offset, shape, strides }) = parse_view(&value) else {
            continue;
        };
        let storage = read_storage(key)?;
        // The axes in their order in memory, which differs for a channels-last model.
        let mut axes: Vec<_> = (0..shape.len()).collect();
        axes.sort_by_key(|&axis| std::cmp::Reverse(strides[axis]));
        let mut count = 1usize;
        for &axis in axes.iter().rev() {
            if shape[axis] > 1 && strides[axis] != count {
                return Err(format!("{name} is not dense: its strides are {strides:?}").into());
            }
            count = count.saturating_mul(shape[axis]);
        }
        let [start, length] =
            [offset, count].map(|values| values.saturating_mul(dtype.size_in_bytes()));
        let values = storage.get(start..).and_then(|rest| rest.get(..length));
        let values = values.ok_or_else(|| format!("{name} is truncated"))?;
        let stored_shape: Vec<_> = axes.iter().map(|&axis| shape[axis]).collect();
        let inverse_axes: Vec<_> = (0..axes.len())
            .filter_map(|axis| axes.iter().position(|&other| other == axis))
            .collect();
        tensors.insert(
            name,
            Tensor::from_raw_buffer(values, dtype, &stored_shape, &Device::Cpu)?
                .permute(inverse_axes)?,
        );
    }
    Ok(Checkpoint { tensors, arguments })
}

/// The layout of a tensor in its storage.
struct View<'a> {
    key: &'a str,
    dtype: DType,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

fn parse_view(object: &Object) -> Option<View<'_>> {
    let Object::Reduce { args, .. } = object else { return None };
    let Object::Tuple(args) = &**args else { return None };
    let [id @ Object::PersistentLoad(_), offset, shape, strides, ..] = &args[..] else {
        // A parameter wraps its tensor.
        return parse_view(args.first()?);
    };
    let [shape, strides] = [shape, strides].map(|list| Vec::<usize>::try_from(list.clone()).ok());
    let ((key, dtype), offset) = (parse_storage(id)?, offset.clone().try_into().ok()?);
    Some(View { key, dtype, offset, shape: shape?, strides: strides? })
        .filter(|view| view.shape.len() == view.strides.len())
}

fn parse_storage(object: &Object) -> Option<(&str, DType)> {
    let Object::PersistentLoad(id) = object else { return None };
    let Object::Tuple(id) = &**id else { return None };
    let [_, Object::Class { class_name, .. }, Object::Unicode(key), ..] = &id[..] else {
        return None;
    };
    let dtype = match class_name.strip_suffix("Storage")? {
        "Float" => DType::F32,
        "Double" => DType::F64,
        "Half" => DType::F16,
        "BFloat16" => DType::BF16,
        "Long" => DType::I64,
        "Byte" | "Bool" => DType::U8,
        _ => return None,
    };
    Some((key, dtype))
}

/// Collects the dtype of every storage, the optimiser's too: the legacy format stores element counts.
fn collect_dtypes(object: &Object, dtypes: &mut HashMap<String, DType>) {
    dtypes.extend(parse_storage(object).map(|(key, dtype)| (key.to_owned(), dtype)));
    match object {
        Object::Tuple(items) | Object::List(items) => {
            items.iter().for_each(|item| collect_dtypes(item, dtypes))
        }
        Object::Dict(entries) => {
            entries.iter().for_each(|(_, value)| collect_dtypes(value, dtypes))
        }
        Object::Reduce { args, .. } | Object::Build { args, .. } => collect_dtypes(args, dtypes),
        _ => {}
    }
}
